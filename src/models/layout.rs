//! The names and shapes of a model's tensors, as transformers stores them.

use super::DecoderConfig;

pub(crate) const TABLE: &str = "model.embed_tokens";
pub(crate) const FINAL_NORM: &str = "model.norm";
pub(crate) const HEAD: &str = "lm_head";

/// A linear layer of a block.
#[derive(Clone, Copy)]
pub(crate) struct ProjectionShape {
    /// From the block.
    pub name: &'static str,
    pub inputs: usize,
    pub outputs: usize,
    pub has_bias: bool,
}

/// The names of a block's norms.
pub(crate) struct NormNames {
    /// Before the attention, and before the MLP.
    pub inputs: [&'static str; 2],
    pub outputs: Option<[&'static str; 2]>,
    /// Of the queries and of the keys.
    pub heads: Option<[&'static str; 2]>,
}

pub(crate) struct Stored {
    pub name: String,
    pub dims: Vec<usize>,
    /// Whether it is the weight of a block's linear layer.
    pub is_projection: bool,
}

pub(crate) fn block_path(index: usize) -> String {
    format!("model.layers.{index}")
}

impl DecoderConfig {
    /// Query, key, value, output, gate, up and down.
    pub(crate) fn projections(&self) -> [ProjectionShape; 7] {
        let (hidden, inner, biases) =
            (self.hidden_size(), self.intermediate_size(), self.design.biases);
        let queries = self.num_attention_heads() * self.head_dim();
        let keys = self.num_key_value_heads() * self.head_dim();
        let shape =
            |name, inputs, outputs, has_bias| ProjectionShape { name, inputs, outputs, has_bias };
        [
            shape("self_attn.q_proj", hidden, queries, biases.qkv),
            shape("self_attn.k_proj", hidden, keys, biases.qkv),
            shape("self_attn.v_proj", hidden, keys, biases.qkv),
            shape("self_attn.o_proj", queries, hidden, biases.output),
            shape("mlp.gate_proj", hidden, inner, biases.mlp),
            shape("mlp.up_proj", hidden, inner, biases.mlp),
            shape("mlp.down_proj", inner, hidden, biases.mlp),
        ]
    }

    pub(crate) fn norms(&self) -> NormNames {
        const AFTER_ATTENTION: &str = "post_attention_layernorm";
        let outputs =
            self.design.output_norms.then_some([AFTER_ATTENTION, "post_feedforward_layernorm"]);
        let before_mlp =
            if outputs.is_some() { "pre_feedforward_layernorm" } else { AFTER_ATTENTION };
        let heads = self.design.head_norms.then_some(["self_attn.q_norm", "self_attn.k_norm"]);
        NormNames { inputs: ["input_layernorm", before_mlp], outputs, heads }
    }

    /// All that a model's files hold.
    pub(crate) fn tensors(&self) -> Vec<Stored> {
        let (hidden, norms) = (self.hidden_size(), self.norms());
        let weight = |path: &str, dims: &[usize]| Stored {
            name: format!("{path}.weight"),
            dims: dims.to_vec(),
            is_projection: false,
        };
        let table = [self.vocab_size(), hidden];
        let mut all = vec![weight(TABLE, &table), weight(FINAL_NORM, &[hidden])];
        if !self.tie_word_embeddings() {
            all.push(weight(HEAD, &table));
        }
        for block in (0..self.num_hidden_layers()).map(block_path) {
            for ProjectionShape { name, inputs, outputs, has_bias } in self.projections() {
                let path = format!("{block}.{name}");
                all.push(Stored { is_projection: true, ..weight(&path, &[outputs, inputs]) });
                if has_bias {
                    all.push(Stored { name: format!("{path}.bias"), ..weight(&path, &[outputs]) });
                }
            }
            for name in norms.inputs.iter().chain(norms.outputs.iter().flatten()) {
                all.push(weight(&format!("{block}.{name}"), &[hidden]));
            }
            for name in norms.heads.iter().flatten() {
                all.push(weight(&format!("{block}.{name}"), &[self.head_dim()]));
            }
        }
        all
    }
}
