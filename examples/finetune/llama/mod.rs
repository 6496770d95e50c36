//! A Llama or Qwen2 decoder on `msamp::nn`, with the variable names of Hugging Face.

mod config;

use std::sync::Arc;

use candle_core::{DType, Module, Result, Tensor};
pub use config::Config;
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, VarBuilder};

/// The target of a position that has no loss.
pub const IGNORE: i64 = -100;

/// Low-rank adapters for every projection.
pub struct Adapters<'a> {
    pub rank: usize,
    pub alpha: f64,
    pub vb: VarBuilder<'a>,
}

enum Projection {
    Plain(nn::Linear),
    Adapted(nn::LoraLinear),
}

impl Module for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Plain(layer) => layer.forward(x),
            Self::Adapted(layer) => layer.forward(x),
        }
    }
}

struct Block {
    /// In the order of [`Config::projections`].
    projections: Vec<Projection>,
    attention_norm: nn::RmsNorm,
    mlp_norm: nn::RmsNorm,
    head_dim: usize,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder, adapters: Option<&Adapters>) -> Result<Self> {
        let projection = |(name, inputs, outputs): (&str, usize, usize)| {
            let bias = match name {
                "self_attn.o_proj" => config.output_bias,
                _ if name.starts_with("mlp") => config.mlp_bias,
                _ => config.qkv_bias,
            };
            let base = nn::linear_b(inputs, outputs, bias, vb.pp(name))?;
            let Some(Adapters { rank, alpha, vb: own }) = adapters else {
                return Ok(Projection::Plain(base));
            };
            nn::LoraLinear::new(base, *rank, *alpha, own.pp(vb.prefix()).pp(name))
                .map(Projection::Adapted)
        };
        let norm = |name: &str| nn::rms_norm(config.hidden_size, config.norm_eps, vb.pp(name));
        Ok(Self {
            projections: config.projections().into_iter().map(projection).collect::<Result<_>>()?,
            attention_norm: norm("input_layernorm")?,
            mlp_norm: norm("post_attention_layernorm")?,
            head_dim: config.head_dim,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let [q, k, v, o, gate, up, down] = std::array::from_fn(|index| &self.projections[index]);
        let (batch, tokens, _) = x.dims3()?;
        let normed = self.attention_norm.forward(x)?;
        let heads = |layer: &Projection| {
            layer.forward(&normed)?.reshape((batch, tokens, (), self.head_dim))
        };
        let rotated = |layer: &Projection| nn::rotary_emb::rope_thd(&heads(layer)?, cos, sin);
        let attention = ScaledDotProduct::new().causal(true).tokens_first(true);
        let mixed = attention.forward(&rotated(q)?, &rotated(k)?, &heads(v)?)?;
        let x = (x + o.forward(&mixed.flatten_from(2)?)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        x + down.forward(&nn::ops::silu_mul(&gate.forward(&normed)?, &up.forward(&normed)?)?)?
    }
}

pub struct Llama {
    embedding: nn::Embedding,
    blocks: Vec<Arc<Block>>,
    norm: nn::RmsNorm,
    head: nn::Linear,
    frequencies: Tensor,
    /// Runs each block again in backward instead of keeping its activations.
    pub recompute: bool,
}

impl Llama {
    pub fn new(config: &Config, vb: VarBuilder, adapters: Option<&Adapters>) -> Result<Self> {
        let embedding =
            nn::embedding(config.vocab_size, config.hidden_size, vb.pp("model.embed_tokens"))?;
        let head = if config.tied_head {
            nn::Linear::new(embedding.embeddings().clone(), None)
        } else {
            nn::linear_no_bias(config.hidden_size, config.vocab_size, vb.pp("lm_head"))?
        };
        let block = |index: usize| {
            Block::new(config, vb.pp("model.layers").pp(index), adapters).map(Arc::new)
        };
        Ok(Self {
            embedding,
            blocks: (0..config.layers).map(block).collect::<Result<_>>()?,
            norm: nn::rms_norm(config.hidden_size, config.norm_eps, vb.pp("model.norm"))?,
            head,
            frequencies: Tensor::new(&config.frequencies[..], vb.device())?.unsqueeze(0)?,
            recompute: false,
        })
    }

    fn hidden(&self, ids: &Tensor) -> Result<Tensor> {
        let device = self.frequencies.device();
        let positions =
            Tensor::arange(0, ids.dim(1)? as u32, device)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&self.frequencies)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let mut x = self.embedding.forward(&ids.to_device(device)?)?;
        for block in &self.blocks {
            let (block, cos, sin) = (block.clone(), cos.clone(), sin.clone());
            let run = move |x: &Tensor| block.forward(x, &cos, &sin);
            x = if self.recompute { nn::recompute(&x, run)? } else { run(&x)? };
        }
        self.norm.forward(&x)
    }

    /// The logits of the token that follows each row of `[batch, tokens]` ids.
    pub fn next_logits(&self, ids: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.hidden(ids)?.get_on_dim(1, ids.dim(1)? - 1)?.contiguous()?)
    }

    /// The mean loss over the targets that are not [`IGNORE`].
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        nn::loss::linear_cross_entropy(&self.head, &self.hidden(ids)?, targets, Some(IGNORE))
    }

    /// Each adapter, with the name of the weight that it changes.
    pub fn adapters(&self, config: &Config) -> Vec<(String, nn::LoraLinear)> {
        let mut adapters = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            for (projection, (name, ..)) in block.projections.iter().zip(config.projections()) {
                if let Projection::Adapted(layer) = projection {
                    adapters.push((format!("model.layers.{index}.{name}.weight"), layer.clone()));
                }
            }
        }
        adapters
    }
}
