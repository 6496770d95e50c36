//! The baseline: the library's decoder on candle_nn's own layers and differentiable ops.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder};
use msamp::models::DecoderConfig;
use serde_json::Value;

struct Block {
    projections: Vec<Linear>,
    attention_norm: RmsNorm,
    mlp_norm: RmsNorm,
}

pub struct PlainLlama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    config: DecoderConfig,
    frequencies: Vec<f32>,
}

impl PlainLlama {
    /// `json` is the file that `config` was read from.
    pub fn new(config: &DecoderConfig, json: &Value, vb: VarBuilder) -> Result<Self> {
        let biased = json["model_type"] != "llama"
            || json["attention_bias"] == true
            || json["mlp_bias"] == true;
        if !config.tie_word_embeddings() || biased {
            candle_core::bail!("the baseline has a tied head and no biases");
        }
        let (hidden, inner, head_dim) =
            (config.hidden_size(), config.intermediate_size(), config.head_dim());
        let queries = config.num_attention_heads() * head_dim;
        let keys = config.num_key_value_heads() * head_dim;
        let projections = [
            ("self_attn.q_proj", hidden, queries),
            ("self_attn.k_proj", hidden, keys),
            ("self_attn.v_proj", hidden, keys),
            ("self_attn.o_proj", queries, hidden),
            ("mlp.gate_proj", hidden, inner),
            ("mlp.up_proj", hidden, inner),
            ("mlp.down_proj", inner, hidden),
        ];
        // Rope scaling is left out: it changes the angles, and not the work that is timed.
        let theta = json["rope_parameters"]["rope_theta"]
            .as_f64()
            .or(json["rope_theta"].as_f64())
            .unwrap_or(10_000.0);
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / head_dim as f64) as f32;
        let eps = json["rms_norm_eps"].as_f64().unwrap_or(1e-6);
        let norm = |vb: VarBuilder| candle_nn::rms_norm(hidden, eps, vb);
        let block = |index: usize| {
            let vb = vb.pp("model.layers").pp(index);
            let layers = projections.map(|(name, inputs, outputs)| {
                candle_nn::linear_no_bias(inputs, outputs, vb.pp(name))
            });
            Ok(Block {
                projections: layers.into_iter().collect::<Result<_>>()?,
                attention_norm: norm(vb.pp("input_layernorm"))?,
                mlp_norm: norm(vb.pp("post_attention_layernorm"))?,
            })
        };
        Ok(Self {
            embedding: candle_nn::embedding(
                config.vocab_size(),
                hidden,
                vb.pp("model.embed_tokens"),
            )?,
            blocks: (0..config.num_hidden_layers()).map(block).collect::<Result<_>>()?,
            norm: norm(vb.pp("model.norm"))?,
            config: config.clone(),
            frequencies: (0..head_dim / 2).map(frequency).collect(),
        })
    }

    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let ((batch, tokens), device) = (ids.dims2()?, ids.device());
        let (heads, head_dim) = (self.config.num_attention_heads(), self.config.head_dim());
        let kv_heads = self.config.num_key_value_heads();
        let positions =
            Tensor::arange(0, tokens as u32, device)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let angles =
            positions.broadcast_mul(&Tensor::new(&self.frequencies[..], device)?.unsqueeze(0)?)?;
        let (cos, sin, mask) =
            (angles.cos()?, angles.sin()?, Tensor::tril2(tokens, DType::F32, device)?.log()?);
        let mut x = self.embedding.forward(ids)?;
        for block in &self.blocks {
            let [q, k, v, o, gate, up, down] =
                std::array::from_fn(|index| &block.projections[index]);
            let normed = block.attention_norm.forward_diff(&x)?;
            let split = |layer: &Linear| {
                layer
                    .forward(&normed)?
                    .reshape((batch, tokens, (), head_dim))?
                    .transpose(1, 2)?
                    .contiguous()
            };
            let rotated =
                |layer: &Linear| candle_nn::rotary_emb::rope_slow(&split(layer)?, &cos, &sin);
            let repeated = |x: Tensor| {
                Tensor::cat(&vec![&x; heads / kv_heads], 2)?
                    .reshape((batch, heads, tokens, head_dim))
            };
            let scores =
                (rotated(q)?.matmul(&repeated(rotated(k)?)?.t()?)? / (head_dim as f64).sqrt())?;
            let mixed = candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?
                .matmul(&repeated(split(v)?)?)?;
            x = (x + o.forward(&mixed.transpose(1, 2)?.reshape((batch, tokens, ()))?)?)?;
            let normed = block.mlp_norm.forward_diff(&x)?;
            x = (x + down.forward(&(gate.forward(&normed)?.silu()? * up.forward(&normed)?)?)?)?;
        }
        let logits = Linear::new(self.embedding.embeddings().clone(), None)
            .forward(&self.norm.forward_diff(&x)?)?;
        candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &targets.flatten_all()?)
    }
}
