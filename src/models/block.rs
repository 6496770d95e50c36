//! One block: attention and a gated MLP, each after a norm and beside a residual.

use candle_core::{Module, Result, Tensor};

use super::DecoderConfig;
use super::cache::Sequence;
use super::layout::{ProjectionShape, block_path};
use crate::nn::attention::ScaledDotProduct;
use crate::nn::{self, AttentionBlock, GatedMlp, Init, Norm, Positions, Projection, VarBuilder};

pub(super) struct Block {
    /// Of the projections, from the model's root.
    paths: [String; 7],
    /// The norms' weights, by their names.
    pub gains: Vec<(String, Tensor)>,
    /// An index into the model's ropes.
    pub rope: Option<usize>,
    attention: AttentionBlock,
    mlp: GatedMlp,
}

/// An RMS norm of the config's kind, which starts out with a gain of one.
pub(super) fn norm(config: &DecoderConfig, width: usize, vb: VarBuilder) -> Result<Norm> {
    let is_offset = config.design.offset_gains;
    let weight =
        vb.get_with_hints(width, "weight", Init::Const(if is_offset { 0.0 } else { 1.0 }))?;
    Ok(Norm { layer: nn::LayerNorm::rms_norm(weight, config.rms_norm_eps), is_offset })
}

impl Block {
    /// `vb` is at the model's root, and `index` is the block's place in it.
    pub fn new(config: &DecoderConfig, index: usize, vb: &VarBuilder) -> Result<Self> {
        let (design, names, root) = (&config.design, config.norms(), block_path(index));
        let (vb, layer, mut gains) = (vb.pp(&root), design.layers[index], Vec::new());
        let mut norms = |names: [&str; 2], width: usize| -> Result<[Norm; 2]> {
            let pair =
                [norm(config, width, vb.pp(names[0]))?, norm(config, width, vb.pp(names[1]))?];
            for (name, norm) in names.iter().zip(&pair) {
                gains.push((format!("{root}.{name}.weight"), norm.layer.weight().clone()));
            }
            Ok(pair)
        };
        let linear = |shape: ProjectionShape| -> Result<Projection> {
            Ok(nn::linear_b(shape.inputs, shape.outputs, shape.has_bias, vb.pp(shape.name))?.into())
        };
        let [query, key, value, output, gate, up, down] = config.projections();
        let [before_attention, before_mlp] = norms(names.inputs, config.hidden_size())?;
        let [after_attention, after_mlp] = match names.outputs {
            Some(names) => norms(names, config.hidden_size())?.map(Some),
            None => [None, None],
        };

        let layers = [linear(query)?, linear(key)?, linear(value)?, linear(output)?];
        let mut attention = AttentionBlock::of(before_attention, layers, config.head_dim())?
            .output_norm(after_attention);
        if let Some(names) = names.heads {
            let [queries, keys] = norms(names, config.head_dim())?;
            attention = attention.head_norms(queries, keys);
        }
        if let Some(window) = layer.window {
            attention = attention.window(window);
        }
        if let Some(scale) = design.attention_scale {
            attention = attention.scale(scale);
        }
        let mlp = GatedMlp::of(before_mlp, [linear(gate)?, linear(up)?, linear(down)?])?
            .gelu(design.is_gelu)
            .output_norm(after_mlp);
        let paths = config.projections().map(|shape| format!("{root}.{}", shape.name));
        Ok(Self { paths, gains, rope: layer.rope, attention, mlp })
    }

    /// `x` is `[batch, tokens, hidden_size]`.
    pub fn forward(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        self.mlp.forward(&self.attention.forward(x, positions)?)
    }

    /// `x` is `[1, tokens, hidden_size]`: the pending tokens of the one sequence, or the one of each. They attend to
    /// those that their sequence has for the block of this `index`, and are written there.
    pub fn extend(
        &self,
        x: &Tensor,
        positions: &Positions,
        index: usize,
        sequences: &mut [&mut Sequence],
    ) -> Result<Tensor> {
        let mut attend = |attention: &ScaledDotProduct, [q, k, v]: [Tensor; 3]| {
            let (_, tokens, heads, width) = k.dims4()?;
            let by_sequence = |x: &Tensor| {
                x.reshape((sequences.len(), 1, tokens / sequences.len(), heads, width))
            };
            let new = Tensor::cat(&[by_sequence(&k)?, by_sequence(&v)?], 1)?.contiguous()?;
            let written = sequences
                .iter_mut()
                .enumerate()
                .map(|(row, seen)| seen.write(index, &new.get(row)?));
            attention.over_caches(&q, &written.collect::<Result<Vec<_>>>()?)
        };
        self.mlp.forward(&self.attention.forward_cached(x, positions, &mut attend)?)
    }

    /// Each linear layer, with its path from the model's root.
    pub fn projections(&self) -> impl Iterator<Item = (&String, &Projection)> {
        self.paths.iter().zip(self.attention.projections().iter().chain(self.mlp.projections()))
    }
}
