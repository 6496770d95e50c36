//! One block: attention and a gated MLP, each after a norm and beside a residual.

use candle_core::{Module, Result, Tensor};

use super::DecoderConfig;
use super::cache::KeysValues;
use super::lora::Projection;
use super::rope::Angles;
use crate::nn::attention::ScaledDotProduct;
use crate::nn::{self, VarBuilder};

#[derive(Clone)]
pub(super) struct Block {
    /// Query, key, value, output, gate, up and down.
    pub projections: [Projection; 7],
    attention_norm: nn::RmsNorm,
    mlp_norm: nn::RmsNorm,
    head_dim: usize,
}

impl Block {
    /// `vb` is at the model's root, and `index` is the block's place in it.
    pub fn new(config: &DecoderConfig, index: usize, vb: &VarBuilder) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size(), config.intermediate_size());
        let queries = config.num_attention_heads() * config.head_dim();
        let keys = config.num_key_value_heads() * config.head_dim();
        let path = |name: &str| format!("model.layers.{index}.{name}");
        let projection =
            |name, inputs, outputs, bias| Projection::new(path(name), inputs, outputs, bias, vb);
        let norm = |name| nn::rms_norm(hidden, config.rms_norm_eps, vb.pp(path(name)));
        Ok(Self {
            projections: [
                projection("self_attn.q_proj", hidden, queries, config.biases.qkv)?,
                projection("self_attn.k_proj", hidden, keys, config.biases.qkv)?,
                projection("self_attn.v_proj", hidden, keys, config.biases.qkv)?,
                projection("self_attn.o_proj", queries, hidden, config.biases.output)?,
                projection("mlp.gate_proj", hidden, inner, config.biases.mlp)?,
                projection("mlp.up_proj", hidden, inner, config.biases.mlp)?,
                projection("mlp.down_proj", inner, hidden, config.biases.mlp)?,
            ],
            attention_norm: norm("input_layernorm")?,
            mlp_norm: norm("post_attention_layernorm")?,
            head_dim: config.head_dim(),
        })
    }

    /// `x` is `[batch, tokens, hidden_size]`. Its tokens attend to those in `seen`, and join them.
    pub fn forward(&self, x: &Tensor, angles: &Angles, seen: &mut KeysValues) -> Result<Tensor> {
        self.mlp(&self.attention(x, angles, seen)?)
    }

    fn attention(&self, x: &Tensor, angles: &Angles, seen: &mut KeysValues) -> Result<Tensor> {
        let [query, key, value, output, ..] = &self.projections;
        let (batch, tokens, _) = x.dims3()?;
        let normed = self.attention_norm.forward(x)?;
        let heads = |layer: &Projection| {
            layer.forward(&normed)?.reshape((batch, tokens, (), self.head_dim))
        };
        let queries = angles.rotate(&heads(query)?)?;
        let (keys, values) = seen.append(angles.rotate(&heads(key)?)?, heads(value)?)?;
        let attention = ScaledDotProduct::new().causal(true).tokens_first(true);
        let mixed = attention.forward(&queries, &keys, &values)?;
        x + output.forward(&mixed.flatten_from(2)?)?
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let [.., gate, up, down] = &self.projections;
        let normed = self.mlp_norm.forward(x)?;
        x + down.forward(&nn::ops::silu_mul(&gate.forward(&normed)?, &up.forward(&normed)?)?)?
    }
}
