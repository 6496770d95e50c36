//! The memory that a run will need, from the model's shape alone.

use crate::Recipe;
use crate::models::DecoderConfig;

use super::args::Settings;

/// The input and output width of each of a block's projections.
fn projections(config: &DecoderConfig) -> [(usize, usize); 7] {
    let (hidden, inner) = (config.hidden_size(), config.intermediate_size());
    let queries = config.num_attention_heads() * config.head_dim();
    let keys = config.num_key_value_heads() * config.head_dim();
    [
        (hidden, queries),
        (hidden, keys),
        (hidden, keys),
        (queries, hidden),
        (hidden, inner),
        (hidden, inner),
        (inner, hidden),
    ]
}

/// One process's peak bytes on the CPU in F32, for batches of `tokens` tokens.
pub fn peak_bytes(config: &DecoderConfig, settings: &Settings, tokens: usize, ranks: usize) -> f64 {
    // The program, its tokenizer and the kernels' scratch space.
    const FIXED: f64 = 90e6;
    let per_block = |size: &dyn Fn(f64, f64) -> f64| -> f64 {
        projections(config)
            .into_iter()
            .map(|(inputs, outputs)| size(inputs as f64, outputs as f64))
            .sum()
    };
    let (layers, tokens, hidden) =
        (config.num_hidden_layers() as f64, tokens as f64, config.hidden_size() as f64);
    let table = config.vocab_size() as f64 * hidden;
    let linear = layers * per_block(&|inputs, outputs| inputs * outputs)
        + if config.tie_word_embeddings() { 0.0 } else { table };
    let moments = match settings.opt_level.as_str() {
        _ if settings.f32 => 8.0,
        "O1" => 8.0,
        _ if settings.second_moment_8bit => 2.0,
        _ => 3.0,
    };
    let (weight, gradient, sum) = if settings.f32 { (4.0, 4.0, 4.0) } else { (2.0, 1.0, 2.0) };
    // Per row, a sharded weight is gathered in two casts, and the graph keeps none of a whole one.
    let is_per_row = settings.recipe == Recipe::PerRow.to_string();
    let received = if ranks > 1 && !settings.shard { gradient } else { 0.0 };
    let state = moments + gradient + received + if settings.grad_accum > 1 { sum } else { 0.0 };
    let parameters = match settings.lora_rank {
        None if settings.shard => {
            let sharded = weight + moments + gradient;
            let second_cast = if is_per_row { 1.0 } else { 0.0 };
            linear * (state - moments + second_cast + sharded / ranks as f64)
                + table * (4.0 + state)
        }
        None => linear * (weight + state) + table * (4.0 + state),
        Some(rank) => {
            let adapters = layers * per_block(&|inputs, outputs| rank as f64 * (inputs + outputs));
            linear * if settings.f32 { 4.0 } else { 1.0 }
                + table * 4.0
                + adapters * (weight + state)
        }
    };
    // A block keeps its two outputs in f32, its layers' inputs, and what those layers give its core.
    let is_int8 = settings.recipe == Recipe::Int8.to_string();
    let (input, inner) =
        if settings.f32 { (4.0, 4.0) } else { (if is_int8 { 2.0 } else { 1.0 }, 2.0) };
    let [query, key, value, output, gate, up, down] = projections(config);
    let block = 8.0 * hidden
        + input * (query.0 + output.0 + gate.0 + down.0) as f64
        + inner * (query.1 + key.1 + value.1 + gate.1 + up.1) as f64;
    let keeps_casts = !(settings.f32 || settings.lora_rank.is_some() || is_per_row || is_int8);
    let activations = match settings.recompute {
        true => tokens * (4.0 * hidden * layers + 3.0 * block),
        false => tokens * layers * block + if keeps_casts { linear } else { 0.0 },
    };
    // The head holds all logits, or else a chunk of them and its gradient in f32.
    let in_chunks = 64e6 + if settings.lora_rank.is_some() { 0.0 } else { 4.0 * table };
    let head = (4.0 * tokens * config.vocab_size() as f64).min(in_chunks);
    let training = parameters + activations + head;
    FIXED + if settings.merge { training.max(5.0 * linear + 8.0 * table) } else { training }
}
