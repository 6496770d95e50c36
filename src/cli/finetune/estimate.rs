//! The memory that a run will need, from the model's shape alone.

use crate::Recipe;
use crate::models::layout::block_path;
use crate::models::{DecoderConfig, Lora};

use super::args::Settings;

/// One process's peak bytes on the CPU in F32, for batches of `tokens` tokens.
pub fn peak_bytes(
    config: &DecoderConfig,
    settings: &Settings,
    lora: Option<&Lora>,
    tokens: usize,
    ranks: usize,
) -> f64 {
    // The program, its tokenizer and the kernels' scratch space.
    const FIXED: f64 = 90e6;
    let projections = config.projections().map(|own| (own.inputs, own.outputs));
    let block_weights: f64 =
        projections.iter().map(|&(inputs, outputs)| (inputs * outputs) as f64).sum();
    let (layers, tokens, hidden) =
        (config.num_hidden_layers() as f64, tokens as f64, config.hidden_size() as f64);
    let table = config.vocab_size() as f64 * hidden;
    let linear = layers * block_weights + if config.tie_word_embeddings() { 0.0 } else { table };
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
    let parameters = match lora {
        None if settings.shard => {
            let sharded = weight + moments + gradient;
            let second_cast = if is_per_row { 1.0 } else { 0.0 };
            linear * (state - moments + second_cast + sharded / ranks as f64)
                + table * (4.0 + state)
        }
        None => linear * (weight + state) + table * (4.0 + state),
        Some(lora) => {
            let all = (0..config.num_hidden_layers())
                .flat_map(|index| config.projections().map(|own| (index, own)));
            let adapters: f64 = all
                .filter(|(index, own)| lora.adapts(&format!("{}.{}", block_path(*index), own.name)))
                .map(|(_, own)| (lora.rank * (own.inputs + own.outputs)) as f64)
                .sum();
            linear * if settings.f32 { 4.0 } else { 1.0 }
                + table * 4.0
                + adapters * (weight + state)
        }
    };
    // A block keeps its two outputs in f32, its layers' inputs, and what those layers give its core.
    let is_int8 = settings.recipe == Recipe::Int8.to_string();
    let (input, inner) =
        if settings.f32 { (4.0, 4.0) } else { (if is_int8 { 2.0 } else { 1.0 }, 2.0) };
    let [query, key, value, output, gate, up, down] = projections;
    let block = 8.0 * hidden
        + input * (query.0 + output.0 + gate.0 + down.0) as f64
        + inner * (query.1 + key.1 + value.1 + gate.1 + up.1) as f64;
    let keeps_casts = !(settings.f32 || lora.is_some() || is_per_row || is_int8);
    let activations = match settings.recompute {
        true => tokens * (4.0 * hidden * layers + 3.0 * block),
        false => tokens * layers * block + if keeps_casts { linear } else { 0.0 },
    };
    // The head holds all logits, or else a chunk of them and its gradient in f32.
    let in_chunks = 64e6 + if lora.is_some() { 0.0 } else { 4.0 * table };
    let head = (4.0 * tokens * config.vocab_size() as f64).min(in_chunks);
    // Scoring adapters reads the base again, as it is stored, a block at a time.
    let untied_head = if config.tie_word_embeddings() { 0.0 } else { 6.0 * table };
    let scoring =
        if lora.is_some() && !settings.f32 { untied_head + 4.0 * block_weights } else { 0.0 };
    FIXED + parameters + (activations + head).max(scoring)
}
