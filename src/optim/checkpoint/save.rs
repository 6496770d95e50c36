use std::path::Path;

use candle_nn::VarMap;
use safetensors::Dtype;

use super::{FORMAT, Manifest, Trained, VERSION, WEIGHT, array_keys, stored_dtype};
use crate::context::GENERATOR;
use crate::error::{Error, Result};
use crate::file::{Entry, write_atomically};
use crate::kernels::blocks::Blocks;
use crate::optim::AnyAdam;
use crate::optim::parameter::{ARRAYS, Parameter};

fn arrays(parameter: &Parameter) -> impl Iterator<Item = (&'static str, &Blocks)> {
    ARRAYS
        .into_iter()
        .zip(&parameter.state)
        .filter_map(|(array, blocks)| Some((array, blocks.as_ref()?)))
}

impl AnyAdam {
    pub(crate) fn save(&self, varmap: Option<&VarMap>, path: &Path) -> Result<()> {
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
            .map(|(name, var)| Entry::tensor(format!("{WEIGHT}{name}"), &var, var.dtype()))
            .collect();
        for parameter in &self.parameters {
            for (array, blocks) in arrays(parameter) {
                let ([values, scales], blocks) =
                    (array_keys(array, &parameter.name), blocks.as_ref());
                entries.push(Entry::bytes(
                    values,
                    stored_dtype(blocks.encoding),
                    parameter.var.dims().to_vec(),
                    blocks.bytes,
                ));
                if blocks.encoding.is_scaled() {
                    let dims = vec![parameter.grid().rows, parameter.grid().blocks_per_row()];
                    entries.push(Entry::bytes(
                        scales,
                        Dtype::F32,
                        dims,
                        bytemuck::cast_slice(blocks.scales),
                    ));
                }
            }
        }
        let manifest = serde_json::to_string(&self.manifest())
            .map_err(|error| Error::io(path)(error.into()))?;
        let metadata = [
            ("format", FORMAT.to_owned()),
            ("version", VERSION.to_string()),
            ("manifest", manifest),
        ];
        write_atomically(path, &metadata, entries, true)
    }

    fn manifest(&self) -> Manifest {
        let trained = |parameter: &Parameter| Trained {
            steps: parameter.steps,
            group: parameter.group,
            arrays: arrays(parameter)
                .map(|(array, blocks)| (array.to_owned(), blocks.encoding))
                .collect(),
        };
        Manifest {
            params: self.hyper.fused.clone(),
            options: self.options.clone(),
            counts: self.counts,
            dropout: GENERATOR.get(),
            variables: self
                .parameters
                .iter()
                .map(|parameter| (parameter.name.clone(), trained(parameter)))
                .collect(),
        }
    }
}
