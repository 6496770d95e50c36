use std::path::Path;

use bytemuck::cast_slice;
use candle_nn::VarMap;
use safetensors::Dtype;

use super::{FORMAT, Manifest, Trained, VERSION, WEIGHT, array_keys, stored_dtype};
use crate::array::Array;
use crate::context::{GENERATOR, Generator};
use crate::error::{Error, Result};
use crate::file::{Entry, NewFile, Sink};
use crate::kernels::blocks::Blocks;
use crate::optim::AnyAdam;
use crate::optim::parameter::{ARRAYS, Parameter};

fn arrays(parameter: &Parameter) -> impl Iterator<Item = (&'static str, &Array)> {
    ARRAYS
        .into_iter()
        .zip(&parameter.state)
        .filter_map(|(array, blocks)| Some((array, blocks.as_ref()?)))
}

/// The values of an array, and its scales if it has any. One at a time is copied from a GPU.
fn array_entries<'a>(parameter: &Parameter, name: &str, array: &'a Array) -> Vec<Entry<'a>> {
    let ([values, scales], grid) = (array_keys(name, &parameter.name), parameter.whole_grid());
    let is_shard = parameter.shard.is_some();
    let mut entries = vec![Entry {
        name: values,
        dtype: stored_dtype(array.encoding()),
        dims: parameter.whole_dims().to_vec(),
        produce: Box::new(|sink: Sink| sink(Blocks::as_ref(&*array.to_host()?).bytes)),
        is_shard,
    }];
    entries.extend(array.encoding().is_scaled().then(|| Entry {
        name: scales,
        dtype: Dtype::F32,
        dims: vec![grid.rows, grid.blocks_per_row()],
        produce: Box::new(|sink: Sink| sink(cast_slice(Blocks::as_ref(&*array.to_host()?).scales))),
        is_shard,
    }));
    entries
}

impl AnyAdam {
    pub(crate) fn save(&self, varmap: Option<&VarMap>, path: &Path) -> Result<()> {
        let generators = match &self.peers {
            Some(peers) => peers.generators()?,
            None => vec![GENERATOR.get()],
        };
        self.write(self.checkpoint(varmap, &generators, path), path)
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
        path: &Path,
    ) -> Result<NewFile<'_>> {
        self.hyper.fused.validate()?;
        if self.micro_batches > 0 {
            let expected = "0 when a checkpoint is saved: take or skip the step first";
            return Err(Error::invalid(
                "the number of accumulated gradients",
                self.micro_batches,
                expected,
            ));
        }
        let weights = self.saved_variables(varmap)?.into_iter();
        let mut entries: Vec<_> = weights
            .map(|(name, saved)| saved.entry(format!("{WEIGHT}{name}"), saved.var.dtype()))
            .collect();
        for parameter in &self.parameters {
            entries.extend(
                arrays(parameter).flat_map(|(name, array)| array_entries(parameter, name, array)),
            );
        }
        let manifest = serde_json::to_string(&self.manifest(generators))
            .map_err(|error| Error::io(path)(error.into()))?;
        let metadata = vec![
            ("format", FORMAT.to_owned()),
            ("version", VERSION.to_string()),
            ("manifest", manifest),
        ];
        Ok(NewFile { metadata, entries, checksum: true })
    }

    fn manifest(&self, generators: &[Generator]) -> Manifest {
        let trained = |parameter: &Parameter| Trained {
            steps: parameter.steps,
            stream: parameter.stream.saved(parameter.id()),
            group: parameter.group,
            arrays: arrays(parameter)
                .map(|(array, blocks)| (array.to_owned(), blocks.encoding()))
                .collect(),
        };
        Manifest {
            params: self.hyper.fused.clone(),
            options: self.options.clone(),
            counts: self.counts,
            dropout: generators[0],
            other_dropout: generators[1..].to_vec(),
            variables: self
                .parameters
                .iter()
                .map(|parameter| (parameter.name.clone(), trained(parameter)))
                .collect(),
        }
    }
}
