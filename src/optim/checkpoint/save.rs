use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use candle_core::DType;
use candle_nn::VarMap;
use safetensors::Dtype;

use super::{
    AVERAGE, FORMAT, Freezing, Manifest, Saved, Trained, VERSION, WEIGHT, adapters, array_keys,
    stored_dtype,
};
use crate::autograd::modes::{GENERATOR, Generator};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::file::{Entry, NewFile, Sink, most_precise};
use crate::optim::AnyAdam;
use crate::optim::rule::StateName;
use crate::optim::trained_var::TrainedVar;

/// The values of an array, and its scales if it has any. One at a time is brought to the host.
fn array_entries<'a>(variable: &TrainedVar, name: StateName, array: &'a Array) -> Vec<Entry<'a>> {
    let [values, scales] = array_keys(name, &variable.name);
    let (dims, grid) = (name.dims(variable.whole_dims()), name.grid(variable.whole_dims()));
    let is_shard = variable.shard.is_some();
    let mut entries = vec![Entry {
        name: values,
        dtype: stored_dtype(array.encoding()),
        dims,
        produce: Box::new(|sink: Sink| array.with_stored(|stored| sink(stored.values))?),
        is_shard,
    }];
    entries.extend(array.encoding().is_scaled().then(|| Entry {
        name: scales,
        dtype: Dtype::F32,
        dims: vec![grid.rows, grid.blocks_per_row()],
        produce: Box::new(|sink: Sink| array.with_stored(|stored| sink(stored.scales))?),
        is_shard,
    }));
    entries
}

impl AnyAdam {
    /// An error in `user_data` reaches all ranks.
    pub(crate) fn save(
        &self,
        varmap: Option<&VarMap>,
        path: &Path,
        user_data: Result<Option<String>>,
    ) -> Result<()> {
        let generators = match &self.peers {
            Some(peers) => peers.generators()?,
            None => vec![GENERATOR.get()],
        };
        self.write(
            user_data.and_then(|data| self.checkpoint(varmap, &generators, data, path)),
            path,
        )
    }

    /// A file of weights in `dtype`, with the values of this optimizer's F32 copies where it has them.
    /// `sources` names the variable behind each tensor of the file.
    pub(crate) fn with_f32_copies<'a>(
        &'a self,
        mut file: NewFile<'a>,
        sources: &HashMap<String, String>,
        dtype: DType,
    ) -> NewFile<'a> {
        for entry in &mut file.entries {
            let variable = sources
                .get(&entry.name)
                .and_then(|name| Some(&self.variables[self.position(name).ok()?]));
            if let Some(variable) = variable.filter(|variable| variable.state.master.is_some()) {
                entry.produce = Box::new(move |sink: Sink| {
                    let values = most_precise(&variable.var.detach(), &variable.precise_value()?)?;
                    (Entry::tensor(variable.name.clone(), &values, dtype).produce)(sink)
                });
            }
        }
        file
    }

    /// Writes a file that may have shards in it.
    pub(crate) fn write(&self, file: Result<NewFile>, path: &Path) -> Result<()> {
        match &self.peers {
            Some(peers) => peers.write(file, path),
            None => file?.write_atomically(path),
        }
    }

    fn checkpoint(
        &self,
        varmap: Option<&VarMap>,
        generators: &[Generator],
        user_data: Option<String>,
        path: &Path,
    ) -> Result<NewFile<'_>> {
        self.hyperparameters.fused.validate()?;
        if self.micro_batches > 0 {
            return Err(Error::GradientsPending { action: "save a checkpoint" });
        }
        let weights = self.saved_variables(varmap, None)?;
        let mut entries: Vec<_> = weights
            .iter()
            .map(|(name, saved)| saved.entry(format!("{WEIGHT}{name}"), saved.var.dtype()))
            .collect();
        for variable in &self.variables {
            entries.extend(
                variable
                    .state
                    .iter()
                    .flat_map(|(name, array)| array_entries(variable, name, array)),
            );
            entries.extend(variable.average.as_ref().map(|average| Entry {
                dims: variable.whole_dims().to_vec(),
                is_shard: variable.shard.is_some(),
                ..Entry::tensor(format!("{AVERAGE}{}", variable.name), average, average.dtype())
            }));
        }
        let manifest = Manifest { user_data, ..self.manifest(generators, &weights) };
        let json =
            serde_json::to_string(&manifest).map_err(|error| Error::io(path)(error.into()))?;
        let metadata = vec![
            ("format", FORMAT.to_owned()),
            ("version", VERSION.to_string()),
            ("manifest", json),
        ];
        Ok(NewFile { metadata, entries, checksum: true })
    }

    fn manifest(&self, generators: &[Generator], weights: &BTreeMap<String, Saved>) -> Manifest {
        let trained = |variable: &TrainedVar| Trained {
            steps: variable.steps,
            stream: variable.stream.saved(variable.id()),
            group: variable.group,
            freezing: Freezing {
                is_frozen: variable.hold.is_set(),
                has_rested: variable.has_rested,
                began_frozen: variable.began_frozen,
            },
            averaged: variable.average.is_some(),
            wide: variable.has_wide_moments,
            arrays: variable
                .state
                .iter()
                .map(|(name, array)| (name.as_str().to_owned(), array.encoding()))
                .collect(),
        };
        Manifest {
            params: self.hyperparameters.fused.clone(),
            options: self.options.clone(),
            counts: self.counts,
            user_data: None,
            adapters: adapters::settings(weights),
            dropout: generators[0],
            recipes: self.layers_of(weights).recipes(),
            frozen_groups: self
                .variables
                .iter()
                .filter(|variable| variable.is_dormant())
                .filter_map(|own| Some((own.name.clone(), own.group?)))
                .collect(),
            other_dropout: generators[1..].to_vec(),
            variables: self
                .trained_variables()
                .map(|variable| (variable.name.clone(), trained(variable)))
                .collect(),
        }
    }
}
