//! Writing adapters as llama.cpp loads them with `--lora`.

use std::path::Path;

use candle_core::quantized::gguf_file::Value;
use candle_core::{DType, Tensor};

use super::architecture::{Architecture, renamed};
use super::export::{in_f32, write};
use crate::backend::{HOST, tensors};
use crate::models::DecoderWeights;
use crate::nn::Linear;
use crate::nn::adapter::Change;
use crate::param::Role;
use crate::weights::Site;
use crate::{Error, Result};

/// A weight's change as `scale * up * down`, whether it is a layer's or a table's.
struct Factors {
    up: Tensor,
    down: Tensor,
    scale: f64,
}

fn values(layer: &Linear) -> Result<Tensor> {
    tensors::converted(&layer.master()?.to_device(&HOST)?, DType::F32)
}

/// `None` if the site has no adapter.
fn factors(site: &Site) -> Result<Option<Factors>> {
    let refusal = |what: &str| {
        Error::mismatch(
            &site.name,
            format_args!("{what}, which a GGUF adapter cannot hold: export the merged model"),
        )
    };
    let part = site.part();
    if part.has_target(site.role) {
        return Err(refusal("is trained through its rounding"));
    }
    if !part.is_adapted(site.role) {
        return Ok(None);
    }
    if part.stored().is_some_and(|stored| stored.new_rows.is_some()) {
        return Err(refusal("has rows for new tokens"));
    }
    // llama.cpp finds an adapter by its weight's name, and a tied head has the table's.
    if site.is_tied {
        return Err(refusal("is trained although the head is tied to the embeddings"));
    }
    Ok(Some(match part.adapter(site.role).as_deref().map(|adapter| &adapter.change) {
        Some(Change::LowRank(low_rank)) if low_rank.magnitude.is_some() => {
            return Err(refusal("has DoRA"));
        }
        Some(Change::LowRank(low_rank)) => {
            let (up, down) = (values(&low_rank.up)?, values(&low_rank.down)?);
            let (up, down) = if low_rank.is_on_table { (down.t()?, up.t()?) } else { (up, down) };
            Factors { up, down, scale: low_rank.scale }
        }
        // Each trained row is a change of rank one.
        Some(Change::Tokens(tokens)) => {
            let ids = tokens.ids.to_device(&HOST)?;
            let down = (values(&tokens.head)? - part.base_weight()?.rows(ids.to_vec1()?)?)?;
            let rows = Tensor::arange(0, part.dims[0] as u32, &HOST)?.unsqueeze(1)?;
            Factors {
                up: rows.broadcast_eq(&ids.unsqueeze(0)?)?.to_dtype(DType::F32)?,
                down,
                scale: 1.0,
            }
        }
        _ => return Err(refusal("trains whole")),
    }))
}

impl DecoderWeights {
    /// Writes the model's adapters alone, atomically, in F32. llama.cpp loads the file with `--lora`, over any GGUF
    /// file of the base.
    ///
    /// # Errors
    /// [`Error::NoAdapters`], and [`Error::Mismatch`] for what such a file cannot hold: DoRA, a module that trains whole,
    /// new tokens, an adapter on tied embeddings, and [`Self::quantize_for`].
    pub fn export_gguf_lora(&self, path: impl AsRef<Path>) -> Result<()> {
        let (merged, mut tensors, mut alpha) = (self.merged(), Vec::new(), None);
        let (config, architecture) = (&merged.config, Architecture::holding(&merged.config)?);
        for ours in config.tensors().into_iter().map(|tensor| tensor.name) {
            let (name, site) = (renamed(config, &ours)?, merged.site(&ours)?);
            let Some(Factors { up, down, scale }) = factors(site)? else { continue };
            // The file has one alpha, so each adapter's own scale goes into its weights.
            let rank = down.dim(0)? as f64;
            let in_file = f64::from(*alpha.get_or_insert((scale * rank) as f32)) / rank;
            let up = architecture.arranged(config, &name, (up * (scale / in_file))?)?;
            if !tensors::is_finite(&up)? || !tensors::is_finite(&down)? {
                return Err(Error::mismatch(
                    &ours,
                    "has an adapter with values that are not finite",
                ));
            }
            // llama.cpp looks up the rows of a table's A, and multiplies them by its B.
            let (a, b) = if site.is(Role::Table) { (up, down.t()?) } else { (down, up) };
            tensors.extend([
                (format!("{name}.lora_a"), in_f32(&a)?),
                (format!("{name}.lora_b"), in_f32(&b)?),
            ]);
        }
        let text = |text: &str| Value::String(text.to_owned());
        let metadata = [
            ("general.architecture", text(architecture.name())),
            ("general.type", text("adapter")),
            ("adapter.type", text("lora")),
            ("adapter.lora.alpha", Value::F32(alpha.ok_or(Error::NoAdapters)?)),
        ];
        write(path.as_ref(), &metadata.map(|(key, value)| (key.to_owned(), value)).into(), &tensors)
    }
}
