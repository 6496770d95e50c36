//! A BERT encoder on `msamp::nn`, with the variable names of Hugging Face.

use candle_core::{Module, Result, Tensor};
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, VarBuilder};

#[derive(serde::Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub max_position_embeddings: usize,
    vocab_size: usize,
    type_vocab_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: nn::Activation,
    hidden_dropout_prob: f32,
    layer_norm_eps: f64,
}

/// A projection whose output is dropped out, added to the residual and normalized.
struct Output {
    dense: nn::Linear,
    norm: nn::LayerNorm,
}

struct Layer {
    qkv: [nn::Linear; 3],
    attention_output: Output,
    intermediate: nn::Linear,
    output: Output,
}

pub struct Bert {
    words: nn::Embedding,
    positions: nn::Embedding,
    token_types: nn::Embedding,
    norm: nn::LayerNorm,
    layers: Vec<Layer>,
    heads: usize,
    activation: nn::Activation,
    dropout: nn::Dropout,
}

impl Bert {
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        // A checkpoint with a task head keeps the encoder under this prefix.
        let vb = if vb.contains_tensor("bert.embeddings.word_embeddings.weight") {
            vb.pp("bert")
        } else {
            vb
        };
        let hidden = config.hidden_size;
        let norm =
            |vb: &VarBuilder| nn::layer_norm(hidden, config.layer_norm_eps, vb.pp("LayerNorm"));
        let output = |inputs: usize, vb: VarBuilder| -> Result<Output> {
            Ok(Output { dense: nn::linear(inputs, hidden, vb.pp("dense"))?, norm: norm(&vb)? })
        };
        let layer = |index: usize| {
            let vb = vb.pp("encoder.layer").pp(index);
            let [q, k, v] = ["query", "key", "value"]
                .map(|name| nn::linear(hidden, hidden, vb.pp("attention.self").pp(name)));
            Ok(Layer {
                qkv: [q?, k?, v?],
                attention_output: output(hidden, vb.pp("attention.output"))?,
                intermediate: nn::linear(
                    hidden,
                    config.intermediate_size,
                    vb.pp("intermediate.dense"),
                )?,
                output: output(config.intermediate_size, vb.pp("output"))?,
            })
        };
        let table =
            |rows: usize, name: &str| nn::embedding(rows, hidden, vb.pp("embeddings").pp(name));
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?,
            positions: table(config.max_position_embeddings, "position_embeddings")?,
            token_types: table(config.type_vocab_size, "token_type_embeddings")?,
            norm: norm(&vb.pp("embeddings"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            heads: config.num_attention_heads,
            activation: config.hidden_act,
            dropout: nn::Dropout::new(config.hidden_dropout_prob),
        })
    }

    /// The mean of the last layer over the tokens at which `mask`, `[batch, tokens]` in F32, is 1.
    pub fn pooled(&self, ids: &Tensor, mask: &Tensor, train: bool) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        let positions = self.positions.forward(&Tensor::arange(0, tokens as u32, ids.device())?)?;
        let x = (self.words.forward(ids)? + self.token_types.forward(&ids.zeros_like()?)?)?
            .broadcast_add(&positions)?;
        let mut x = self.dropout.forward(&self.norm.forward(&x)?, train)?;
        let attention = ScaledDotProduct::new().tokens_first(true).padding_mask(mask);
        let finish = |output: &Output, inner: &Tensor, residual: &Tensor| {
            output
                .norm
                .forward(&(self.dropout.forward(&output.dense.forward(inner)?, train)? + residual)?)
        };
        for layer in &self.layers {
            let [q, k, v] = layer
                .qkv
                .each_ref()
                .map(|layer| layer.forward(&x)?.reshape((batch, tokens, self.heads, ())));
            x = finish(
                &layer.attention_output,
                &attention.forward(&q?, &k?, &v?)?.flatten_from(2)?,
                &x,
            )?;
            x = finish(
                &layer.output,
                &self.activation.forward(&layer.intermediate.forward(&x)?)?,
                &x,
            )?;
        }
        x.broadcast_mul(&mask.unsqueeze(2)?)?.sum(1)?.broadcast_div(&mask.sum_keepdim(1)?)
    }
}
