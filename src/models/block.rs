//! One block: attention and a gated MLP, each after a norm and beside a residual.

use candle_core::{Module, Result, Tensor};

use super::DecoderConfig;
use super::cache::KeysValues;
use crate::nn::{self, AttentionBlock, GatedMlp, Positions, Projection, VarBuilder};

const PROJECTIONS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];

#[derive(Clone)]
pub(super) struct Block {
    /// From the model's root.
    path: String,
    attention: AttentionBlock,
    mlp: GatedMlp,
}

impl Block {
    /// `vb` is at the model's root, and `index` is the block's place in it.
    pub fn new(config: &DecoderConfig, index: usize, vb: &VarBuilder) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size(), config.intermediate_size());
        let queries = config.num_attention_heads() * config.head_dim();
        let keys = config.num_key_value_heads() * config.head_dim();
        let path = format!("model.layers.{index}");
        let (vb, biases) = (vb.pp(&path), &config.biases);
        let linear = |name, inputs, outputs, bias| nn::linear_b(inputs, outputs, bias, vb.pp(name));
        let norm = |name| nn::rms_norm(hidden, config.rms_norm_eps, vb.pp(name));
        let [query, key, value, output, gate, up, down] = PROJECTIONS;
        let attention = AttentionBlock::new(
            norm("input_layernorm")?,
            linear(query, hidden, queries, biases.qkv)?,
            linear(key, hidden, keys, biases.qkv)?,
            linear(value, hidden, keys, biases.qkv)?,
            linear(output, queries, hidden, biases.output)?,
            config.head_dim(),
        )?;
        let mlp = GatedMlp::new(
            norm("post_attention_layernorm")?,
            linear(gate, hidden, inner, biases.mlp)?,
            linear(up, hidden, inner, biases.mlp)?,
            linear(down, inner, hidden, biases.mlp)?,
        )?;
        Ok(Self { path, attention, mlp })
    }

    /// `x` is `[batch, tokens, hidden_size]`.
    pub fn forward(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        self.mlp.forward(&self.attention.forward(x, positions)?)
    }

    /// The tokens of `x` attend to those in `seen`, and join them.
    pub fn extend(
        &self,
        x: &Tensor,
        positions: &Positions,
        seen: &mut KeysValues,
    ) -> Result<Tensor> {
        self.mlp.forward(&self.attention.forward_cached(x, positions, |k, v| seen.append(k, v))?)
    }

    /// Each linear layer, with its path from the model's root.
    pub fn projections(&self) -> impl Iterator<Item = (String, &Projection)> {
        self.paths()
            .into_iter()
            .zip(self.attention.projections().iter().chain(self.mlp.projections()))
    }

    pub fn projections_mut(&mut self) -> impl Iterator<Item = (String, &mut Projection)> {
        let paths = self.paths().into_iter();
        paths.zip(self.attention.projections_mut().iter_mut().chain(self.mlp.projections_mut()))
    }

    fn paths(&self) -> [String; 7] {
        PROJECTIONS.map(|name| format!("{}.{name}", self.path))
    }
}
