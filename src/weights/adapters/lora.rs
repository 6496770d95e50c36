//! The settings of adapters.

use std::path::Path;
use std::sync::Arc;

use fancy_regex::Regex;

use super::peft;
use crate::error::{Error, Result};
use crate::file::TensorFile;
use crate::nn::ops;

/// Far above any rank in use, and low enough that an adapter's size cannot overflow.
const LARGEST_RANK: usize = 1 << 16;

/// The settings of [`Adapters`](crate::Adapters), as in PEFT's `LoraConfig`.
///
/// ```
/// use msamp::models::Lora;
/// let lora = Lora::new(8, 16.0)
///     .targets(["q_proj", "v_proj", "lm_head"])
///     .rank_pattern([("v_proj", 4)])
///     .also_train(["model.norm"])
///     .dora(true);
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    pub(super) rank: usize,
    pub(super) alpha: f64,
    pub(super) drop_p: f32,
    pub(super) is_dora: bool,
    /// Whether alpha is divided by the root of the rank.
    pub(super) is_rank_stabilised: bool,
    pub(super) targets: Option<Vec<String>>,
    pub(super) rank_pattern: Vec<(String, usize)>,
    pub(super) alpha_pattern: Vec<(String, f64)>,
    pub(super) also_trained: Vec<String>,
    /// The ids that train, by the end of a layer's path. `None` stands for the token embeddings.
    pub(super) tokens: Vec<(Option<String>, Vec<u32>)>,
    /// Whether a table and its head stay tied if one of them trains whole. By default they do if that is the table.
    pub(super) keeps_tie: Option<bool>,
    pub(super) seed: Option<u64>,
    /// The trained values, which also say which layers are adapted.
    pub(super) saved: Option<Arc<TensorFile>>,
}

fn owned<T>(pairs: impl IntoIterator<Item = (impl Into<String>, T)>) -> Vec<(String, T)> {
    pairs.into_iter().map(|(pattern, value)| (pattern.into(), value)).collect()
}

impl Lora {
    /// Adapters whose output is scaled by `alpha / rank`.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self {
            rank,
            alpha,
            drop_p: 0.0,
            is_dora: false,
            is_rank_stabilised: false,
            targets: None,
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            also_trained: Vec::new(),
            tokens: Vec::new(),
            keeps_tie: None,
            seed: None,
            saved: None,
        }
    }

    /// The adapters that [`Adapters::save`](crate::Adapters::save) or PEFT wrote to `folder`. Attaching them
    /// gives them their saved values, so this is for changing a setting first, such as the dropout.
    ///
    /// # Errors
    /// [`Error::UnsupportedAdapter`] names a setting that msamp lacks.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        peft::read(folder.as_ref())
    }

    /// Dropout on the input of each Linear layer's adapter, except under [`no_grad`](crate::nn::no_grad).
    pub fn dropout(self, drop_p: f32) -> Self {
        Self { drop_p, ..self }
    }

    /// Adapts only the layers whose paths end in one of `names`, as PEFT's `target_modules` does: `q_proj`, or
    /// `layers.0.mlp.up_proj`. Each name must match one.
    ///
    /// An embedding table gets an adapter only if it is named here. So does a head that is tied to one, which
    /// goes by `lm_head`.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Gives some layers another rank. As in PEFT, each pattern is a regular expression for the end of a
    /// layer's path, and the first that matches counts. Each must match one.
    pub fn rank_pattern(self, ranks: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Self {
        Self { rank_pattern: owned(ranks), ..self }
    }

    /// Gives some layers another alpha, by patterns like those of [`Self::rank_pattern`].
    pub fn alpha_pattern(self, alphas: impl IntoIterator<Item = (impl Into<String>, f64)>) -> Self {
        Self { alpha_pattern: owned(alphas), ..self }
    }

    /// Makes them DoRA: each adapter also learns the length of every output's weights.
    pub fn dora(self, is_dora: bool) -> Self {
        Self { is_dora, ..self }
    }

    /// Trains and saves whole the modules whose paths end in one of `names`, such as a new `classifier`, as
    /// PEFT's `modules_to_save` does. Each name must match one.
    ///
    /// If that includes an embedding table, its tied head stays tied and trains with it. Naming the head, here or
    /// in [`Self::targets`], unties it.
    pub fn also_train(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { also_trained: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Trains the embeddings of these tokens, and their rows of a tied head, as PEFT's
    /// `trainable_token_indices` does.
    pub fn trainable_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.tokens.push((None, ids.into_iter().collect()));
        self
    }

    /// [`Self::trainable_tokens`] for the table or the head whose path ends in `name`, such as `lm_head`.
    pub fn trainable_tokens_of(
        mut self,
        name: impl Into<String>,
        ids: impl IntoIterator<Item = u32>,
    ) -> Self {
        self.tokens.push((Some(name.into()), ids.into_iter().collect()));
        self
    }

    /// Seeds the initial values; 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether it says itself which layers are adapted.
    pub(crate) fn names_its_layers(&self) -> bool {
        self.targets.is_some() || self.saved.is_some()
    }

    pub(super) fn validate(&self) -> Result<()> {
        let mut ranks = self.rank_pattern.iter().map(|(_, rank)| *rank).chain([self.rank]);
        if let Some(rank) = ranks.find(|rank| !(1..=LARGEST_RANK).contains(rank)) {
            return Err(Error::invalid("LoRA's rank", rank, format!("from 1 to {LARGEST_RANK}")));
        }
        let mut alphas = self.alpha_pattern.iter().map(|(_, alpha)| *alpha).chain([self.alpha]);
        if let Some(alpha) = alphas.find(|alpha| !alpha.is_finite()) {
            return Err(Error::invalid("LoRA's alpha", alpha, "finite"));
        }
        if self.saved.is_some() && self.seed.is_some() {
            return Err(Error::conflict(
                "`Lora::seed`",
                "saved adapters",
                "they have their values already",
            ));
        }
        ops::require_probability(self.drop_p)
    }

    /// For each of `paths`, the value of the first of `patterns` that matches it, or else `default`.
    pub(super) fn resolve<T: Copy>(
        &self,
        patterns: &[(String, T)],
        default: T,
        paths: &[&str],
    ) -> Result<Vec<T>> {
        let mut values = vec![None; paths.len()];
        for (pattern, value) in patterns {
            let invalid = |error| {
                Error::invalid(
                    "a pattern of LoRA",
                    format_args!("`{pattern}`"),
                    format_args!("a regular expression ({error})"),
                )
            };
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(invalid)?;
            let mut has_matched = false;
            for (path, chosen) in paths.iter().zip(&mut values) {
                if regex.is_match(path).map_err(invalid)? {
                    chosen.get_or_insert(*value);
                    has_matched = true;
                }
            }
            if !has_matched && self.saved.is_none() {
                return Err(Error::no_match(format_args!("the pattern `{pattern}`"), paths));
            }
        }
        Ok(values.into_iter().map(|value| value.unwrap_or(default)).collect())
    }
}

/// Whether `name` is the last parts of `path`.
pub(super) fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
