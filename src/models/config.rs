use std::sync::Arc;

use serde_json::Value;

use super::families::{Design, Family};
use super::fields::{self, flag, optional, refusal, size};
use crate::Result;
use crate::weights::parse_json;

/// Above any dense model. It also keeps every product of sizes from overflowing.
const MOST_WEIGHTS: f64 = 1e12;
const MOST_LAYERS: usize = 1 << 12;

/// The checked `config.json` of a [`Decoder`](super::Decoder). The getters have its fields' names.
#[derive(Clone, Debug)]
pub struct DecoderConfig {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    tie_word_embeddings: bool,
    max_position_embeddings: usize,
    attention_dropout: f64,
    pub(crate) rms_norm_eps: f64,
    pub(crate) design: Design,
    /// As it was read.
    pub(crate) json: Arc<Value>,
}

impl DecoderConfig {
    /// Reads the text of a `config.json`, which may start with a byte-order mark.
    ///
    /// # Errors
    /// [`Error::ModelConfig`](crate::Error), which names the architecture or the field that is
    /// missing, invalid or not implemented.
    pub fn from_json(text: &str) -> Result<Self> {
        let given: Value = parse_json(text)
            .map_err(|error| refusal(format!("config.json is not valid JSON: {error}")))?;
        let family = Family::of(&given)?;
        let mut json = (family.defaults)();
        for (field, value) in given.as_object().into_iter().flatten() {
            json[field] = value.clone();
        }
        let json = &json;
        fields::refuse_unsupported(json)?;
        let layers = size(json, "num_hidden_layers", None)?;
        if layers > MOST_LAYERS {
            return Err(refusal(format!(
                "config.json: `num_hidden_layers` is {layers}, which no model has"
            )));
        }
        let hidden_size = size(json, "hidden_size", None)?;
        let heads = size(json, "num_attention_heads", None)?;
        let head_dim = size(json, "head_dim", Some(hidden_size / heads))?;
        let config = Self {
            vocab_size: size(json, "vocab_size", None)?,
            hidden_size,
            intermediate_size: size(json, "intermediate_size", None)?,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: size(json, "num_key_value_heads", Some(heads))?,
            head_dim,
            tie_word_embeddings: flag(json, "tie_word_embeddings")?,
            attention_dropout: optional(json, "attention_dropout")?.unwrap_or(0.0),
            rms_norm_eps: optional(json, "rms_norm_eps")?.unwrap_or(1e-6),
            max_position_embeddings: optional(json, "max_position_embeddings")?
                .unwrap_or(usize::MAX),
            design: (family.design)(json, layers)?,
            json: Arc::new(given),
        };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        if !self.num_attention_heads.is_multiple_of(self.num_key_value_heads) {
            return Err(refusal(
                "config.json: `num_key_value_heads` must divide `num_attention_heads`",
            ));
        }
        if !self.head_dim.is_multiple_of(2) {
            return Err(refusal("config.json: `head_dim` must be even"));
        }
        if self.rms_norm_eps < 0.0 {
            return Err(refusal("config.json: `rms_norm_eps` must not be negative"));
        }
        let heads = (self.num_attention_heads + self.num_key_value_heads) as f64;
        let block_rows = 2.0 * heads * self.head_dim as f64 + 3.0 * self.intermediate_size as f64;
        let rows = self.vocab_size as f64 + self.num_hidden_layers as f64 * block_rows;
        let weights = rows * self.hidden_size as f64;
        if weights > MOST_WEIGHTS {
            return Err(refusal(format!(
                "config.json: the sizes come to {weights:.1e} weights, which no model has"
            )));
        }
        Ok(())
    }

    /// The config as it was read, with the fields that msamp has no use for.
    pub fn json(&self) -> &Value {
        &self.json
    }

    /// The same model with a head of its own.
    pub(super) fn untied(&self) -> Self {
        let mut json = Value::clone(&self.json);
        json["tie_word_embeddings"] = false.into();
        Self { tie_word_embeddings: false, json: Arc::new(json), ..self.clone() }
    }

    /// The same model with `vocab_size` rows in its embeddings and its head. See [`Self::add_tokens`].
    pub fn with_vocab_size(&self, vocab_size: usize) -> Result<Self> {
        let mut json = Value::clone(&self.json);
        json["vocab_size"] = vocab_size.into();
        Self::from_json(&json.to_string())
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The inner width of a block's MLP.
    pub fn intermediate_size(&self) -> usize {
        self.intermediate_size
    }

    /// The number of blocks.
    pub fn num_hidden_layers(&self) -> usize {
        self.num_hidden_layers
    }

    /// The number of query heads.
    pub fn num_attention_heads(&self) -> usize {
        self.num_attention_heads
    }

    /// The number of key heads, and of value heads.
    pub fn num_key_value_heads(&self) -> usize {
        self.num_key_value_heads
    }

    /// The width of an attention head.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// The longest sequence that the model was made for. Nothing here enforces it.
    pub fn max_position_embeddings(&self) -> usize {
        self.max_position_embeddings
    }

    /// The dropout that transformers puts on the attention weights in training. It changes no prediction of
    /// the model, and a [`Decoder`](super::Decoder) trains without it.
    pub fn attention_dropout(&self) -> f64 {
        self.attention_dropout
    }

    /// Whether the output head shares the embedding's table.
    pub fn tie_word_embeddings(&self) -> bool {
        self.tie_word_embeddings
    }
}
