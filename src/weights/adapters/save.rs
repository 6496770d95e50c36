//! Saving adapters as PEFT does.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use candle_core::{Tensor, Var};
use serde_json::json;

use super::{Adapters, fingerprint, peft};
use crate::autograd::attached;
use crate::backend::{HOST, tensors};
use crate::error::{Error, Result};
use crate::file::{Entry, write_atomically};
use crate::nn::adapter::Substitute;
use crate::weights::{Part, Site, export};

impl Adapters {
    /// Writes `adapter_model.safetensors` and `adapter_config.json` into `folder`, for PEFT and for
    /// [`Self::load`]. `base_model` is the name that the config gives the base, such as its id on a hub.
    ///
    /// The files also hold the statistics of batch norm that training has changed.
    ///
    /// # Errors
    /// A weight of the base that has changed since, which the files would lack.
    pub fn save(&self, folder: impl AsRef<Path>, base_model: Option<&str>) -> Result<()> {
        if self.plan.low_ranks.is_empty() {
            return Err(Error::NoAdapters);
        }
        let (folder, variables) = (folder.as_ref(), self.base.variables()?);
        self.require_same_base(&variables)?;
        let entries = self.entries(&variables)?;
        let mut config = peft::config(&self.lora, &self.plan, base_model);
        if self.base.is_decoder {
            config["task_type"] = json!("CAUSAL_LM");
        }
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        export::write(entries.into_values(), &folder.join(peft::WEIGHTS))?;
        write_atomically(folder.join(peft::CONFIG), |mut file| write!(file, "{config:#}"))
    }

    fn entries(
        &self,
        variables: &BTreeMap<String, Var>,
    ) -> Result<BTreeMap<String, Entry<'static>>> {
        let mut entries = Vec::new();
        for (name, var) in variables.iter().filter(|(name, _)| peft::is_adapter_variable(name)) {
            entries.push(Entry::tensor(
                name.clone(),
                &var.detach(),
                Part::of_tensor(var).precise_dtype(),
            ));
        }
        for (site, key) in &self.replaced_bases {
            entries.push(Entry::tensor(
                key.clone(),
                &site.part().base_value()?,
                site.part().precise_dtype(),
            ));
        }
        let is_in_module = |name: &str| {
            self.lora.also_trained.iter().any(|module| peft::is_in_module(name, module))
        };
        // PEFT needs it for a batch norm that trains whole, and candle never reads it.
        for (name, stored) in self.base.origins.iter().flat_map(|origin| &origin.stored) {
            if name.ends_with(".num_batches_tracked") && is_in_module(name) {
                entries.push(export::stored_entry(peft::key(name), stored, stored.dtype()?));
            }
        }
        let mut whole: Vec<_> = self.plan.whole.iter().flatten().collect();
        for site in &self.plan.statistics {
            if is_in_module(&site.name) || has_changed(site)? {
                whole.push(site);
            }
        }
        entries.extend(
            whole.into_iter().map(|site| {
                export::entry(peft::key(&site.name), site, site.part().precise_dtype())
            }),
        );
        Ok(entries.into_iter().map(|entry| (entry.name.clone(), entry)).collect())
    }

    fn require_same_base(&self, variables: &BTreeMap<String, Var>) -> Result<()> {
        for (name, &before) in &self.frozen {
            let is_statistic = || self.plan.statistics.iter().any(|site| site.name == *name);
            if variables.get(name).map(fingerprint).transpose()? != Some(before) && !is_statistic()
            {
                let reason = "has changed under the adapters, and their files would lack that: use `export_merged`. \
                              To keep the base as it is, use an optimizer of `msamp::optim`";
                return Err(Error::mismatch(name, reason));
            }
        }
        Ok(())
    }
}

/// Whether a statistic has other values than before the adapters.
fn has_changed(site: &Site) -> Result<bool> {
    let original = attached::find::<Substitute<Tensor>>(site.part().id)
        .and_then(|substitute| substitute.original.clone());
    let Some((original, now)) = original.zip(site.part().variable()) else { return Ok(false) };
    Ok(!tensors::same_values(&original.to_device(&HOST)?, &now.detach().to_device(&HOST)?)?)
}
