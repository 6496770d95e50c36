//! A trained model's tensors, together with those of its files that it did not change.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::Pretrained;
use crate::backend::tensors;
use crate::error::{Error, Result};
use crate::file::{Entry, NewFile, Sink};
use crate::nn::LowRank;
use crate::param::{Role, Slot, exported, placeholder};
use crate::sync::lock;

/// A tensor that is read when its turn in the file comes.
#[derive(Clone)]
pub(crate) struct Exported {
    pub dims: Vec<usize>,
    pub dtype: DType,
    pub read: Rc<dyn Fn() -> Result<Tensor>>,
}

pub(crate) type Tensors = BTreeMap<String, Exported>;

impl Exported {
    pub fn of(tensor: Tensor, dtype: DType) -> Self {
        Self { dims: tensor.dims().to_vec(), dtype, read: Rc::new(move || Ok(tensor.clone())) }
    }
}

/// Each variable, in the dtype that its layer was built with, unless that would lose training. A master
/// whose layer is gone was built with `model_dtype`.
pub(crate) fn variables(varmap: &VarMap, model_dtype: Option<DType>) -> Result<Tensors> {
    let variables = lock(varmap.data()).clone();
    let built = |var: &Var| {
        let of_master = model_dtype.filter(|_| var.dtype() == DType::F16);
        Slot::find(var).map(|slot| slot.dtype).or(of_master).unwrap_or(var.dtype())
    };
    let lossless = exported::lossless(variables.values().map(|var| (var.dtype(), built(var))));
    let tensor = |(name, var): (String, Var)| {
        placeholder::refuse(&name, &var)?;
        exported::refuse_rounding(&name, &var)?;
        Ok((name, Exported::of(var.detach(), lossless(built(&var)))))
    };
    variables.into_iter().map(tensor).collect()
}

pub(crate) fn write(tensors: Tensors, path: &Path) -> Result<()> {
    let entry = |(name, Exported { dims, dtype, read }): (String, Exported)| {
        let label = name.clone();
        let produce =
            move |sink: Sink| (Entry::tensor(label.clone(), &read()?, dtype).produce)(sink);
        Entry { name, dtype: dtype.into(), dims, produce: Box::new(produce), is_shard: false }
    };
    NewFile::of_weights(tensors.into_iter().map(entry).collect()).write_atomically(path)
}

impl Pretrained {
    /// Writes a whole model, atomically: the variables in the dtypes that they were built with, and every
    /// other tensor of the files as it is there. As in [`Fp8Model::export`](crate::Fp8Model::export), a
    /// BF16 model with master weights has its variables written in F32.
    ///
    /// An unused tensor that the files hold as a copy of an embedding table, as a tied head is, gets the
    /// trained table.
    ///
    /// # Errors
    /// A model with adapters, whose training would be left out: use
    /// [`Adapters::export_merged`](crate::Adapters::export_merged).
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let variables = self.varmap.all_vars().into_iter().filter_map(|var| Slot::find(&var));
        let mut slots = variables.chain(self.constant_slots().into_iter().map(|(_, slot)| slot));
        if slots.any(|slot| slot.adapter::<LowRank>().is_some()) {
            let expected = "without adapters: merge them, or use `Adapters::export_merged`";
            return Err(Error::invalid("the model to export", "adapted", expected));
        }
        write(self.tensors()?, path.as_ref())
    }

    pub(crate) fn tensors(&self) -> Result<Tensors> {
        let model_dtype = lock(&self.log).dtype;
        let mut all = variables(&self.varmap, model_dtype)?;
        let tables = self.trained_tables();
        for (name, (file, key)) in self.stored.iter() {
            if all.contains_key(name) {
                continue;
            }
            let tensor = match self.original_of(name, &tables)? {
                Some(table) => all[table].clone(),
                None => {
                    let (dims, dtype) = (file.info(key)?.shape.clone(), file.dtype(key)?);
                    let (file, key) = (file.clone(), key.clone());
                    Exported { dims, dtype, read: Rc::new(move || file.stored(&key)) }
                }
            };
            all.insert(name.clone(), tensor);
        }
        Ok(all)
    }

    /// Without a layer, as once the model is dropped, any matrix may be one.
    fn trained_tables(&self) -> Vec<String> {
        let variables = lock(self.varmap.data()).clone().into_iter();
        let tables = variables.filter(|(_, var)| {
            var.rank() == 2 && Slot::find(var).is_none_or(|slot| slot.has(Role::Table))
        });
        tables.map(|(name, _)| name).filter(|name| self.stored.contains_key(name)).collect()
    }

    /// The one of `tables` that the files hold a second time as the unused `name`.
    fn original_of<'a>(&self, name: &str, tables: &'a [String]) -> Result<Option<&'a String>> {
        if lock(&self.log).read.contains(name) {
            return Ok(None);
        }
        let (file, key) = &self.stored[name];
        for table in tables {
            let (table_file, table_key) = &self.stored[table];
            if file.info(key)?.shape != table_file.info(table_key)?.shape {
                continue;
            }
            let (copy, original) = (file.stored(key)?, table_file.stored(table_key)?);
            if tensors::with_bytes(&copy, |copy| {
                tensors::with_bytes(&original, |own| own == copy)
            })?? {
                return Ok(Some(table));
            }
        }
        Ok(None)
    }
}
