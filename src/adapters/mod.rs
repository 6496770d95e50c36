//! LoRA on any model that is built on `nn`, chosen by the names of its weights.

mod base;
mod files;
mod merge;
pub(crate) mod peft;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

pub use base::Base;
use candle_core::Var;
use candle_nn::VarMap;

use crate::autograd::frozen::{self, Hold};
use crate::backend::tensors;
use crate::error::{Error, Result, list, warn};
use crate::models::Lora;
use crate::models::lora::{PEFT_ROOT, ends_in};
use crate::nn::{self, LowRank};
use crate::param::Slot;
use crate::sync::lock;

/// Low-rank adapters on the [`Linear`](nn::Linear) layers of a model, with no change to its code.
///
/// Their variables join the model's VarMap under PEFT's names. Its other variables are frozen until
/// [`Self::merge`] or [`Self::remove`], under any optimizer of [`optim`](crate::optim), and [`initialize`](crate::initialize) has
/// those layers multiply in FP8. [`nn::without_adapters`] gives a reference pass. Dropping this handle
/// leaves the adapters in place.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module, Optimizer};
/// use msamp::{Adapters, OptLevel, models::Lora};
/// # let (varmap, folder) = (nn::VarMap::new(), tempfile::tempdir().unwrap());
/// # let model = nn::linear(16, 16, nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu).pp("q_proj"))?;
/// # let x = Tensor::ones((2, 16), DType::F32, &Device::Cpu)?;
///
/// let adapters = Adapters::attach(&varmap, Lora::new(4, 8.0), |name| name.contains("q_proj"))?;
/// let (_, mut optimizer) = msamp::initialize(&varmap, None, OptLevel::O2)?;
/// optimizer.backward_step(&model.forward(&x)?.sqr()?.mean_all()?)?;
/// adapters.save(&folder, None)?;
/// # Ok::<(), msamp::Error>(())
/// ```
pub struct Adapters {
    base: Base,
    lora: Lora,
    /// By the name of the weight.
    layers: BTreeMap<String, Adapted>,
    /// The variables of [`Lora::also_train`].
    whole: Vec<String>,
    /// A checksum of a few values of each other variable.
    frozen: BTreeMap<String, u32>,
}

struct Adapted {
    /// More than one if the model has read a constant twice.
    slots: Vec<Arc<Slot>>,
    adapter: LowRank,
}

/// The path of the layer whose weight is `name`.
fn path_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

fn fingerprint(var: &Var) -> Result<u32> {
    if var.elem_count() == 0 || tensors::encoding(var.dtype()).is_err() {
        return Ok(0);
    }
    tensors::with_bytes(&tensors::sample(var)?, crc32fast::hash)
}

impl Adapters {
    /// Adapts each Linear layer whose weight's full name passes `filter`, and any [`Lora::targets`]. The
    /// model starts out unchanged. Call it before the optimizer is built.
    ///
    /// A head that is tied to an embedding is never adapted, nor a layer of [`Lora::also_train`].
    ///
    /// # Errors
    /// A filter or a name that matches nothing, a model that has adapters already, and, if `base` is a
    /// [`Pretrained`](crate::Pretrained), a new variable that would be neither trained nor saved. A
    /// failed call changes nothing.
    pub fn attach(
        base: impl Into<Base>,
        lora: Lora,
        filter: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let (adapters, variables) = Self::prepare(base.into(), lora, filter)?;
        adapters.install(&variables)
    }

    /// The names of the adapted weights, sorted.
    pub fn adapted(&self) -> impl Iterator<Item = &str> {
        self.layers.keys().map(String::as_str)
    }

    /// Takes the adapters off the layers and out of the VarMap, and unfreezes the model. This handle is
    /// then empty. To train the model further, build a new optimizer.
    pub fn remove(&mut self) {
        for (name, Adapted { slots, adapter }) in &std::mem::take(&mut self.layers) {
            adapter.down.slot.forget_base();
            adapter.up.slot.forget_base();
            slots.iter().for_each(|slot| slot.set_adapter(None));
            for name in peft::tensor_names(path_of(name)) {
                lock(self.base.varmap.data()).remove(&name);
            }
        }
    }

    /// Adapters that the model does not know yet, and their variables.
    fn prepare(base: Base, lora: Lora, filter: impl Fn(&str) -> bool) -> Result<(Self, VarMap)> {
        lora.validate_numbers()?;
        let (existing, mut layers) = (base.variables()?, base.layers()?);
        if layers.values().flatten().any(|slot| slot.adapter::<LowRank>().is_some())
            || existing.iter().any(|(name, var)| {
                name.starts_with(PEFT_ROOT) || frozen::is_under_adapters(Slot::id_of(var))
            })
        {
            return Err(Error::invalid(
                "the model",
                "already adapted",
                "without adapters: merge or remove them first",
            ));
        }
        let whole = trained_whole(&base, &lora, &existing)?;
        layers.retain(|name, _| !whole.contains(name));
        let candidates: Vec<_> = layers.keys().cloned().collect();
        let mut seen = HashSet::new();
        layers.retain(|name, slots| {
            filter(name) && lora.adapts(path_of(name)) && seen.insert(slots[0].id)
        });
        let is_unmatched =
            |target: &&String| !layers.keys().any(|name| ends_in(path_of(name), target));
        let unmatched = lora.targets.iter().flatten().find(is_unmatched);
        if layers.is_empty() || unmatched.is_some() {
            return Err(no_layer(unmatched, &candidates));
        }

        let (variables, mut adapted) = (VarMap::new(), BTreeMap::new());
        for (name, slots) in layers {
            let vb = nn::seeded_var_builder(
                &variables,
                lora.seed.unwrap_or(0),
                slots[0].dtype,
                &slots[0].device,
            );
            let adapter = LowRank::new(
                &slots[0],
                lora.rank,
                lora.alpha,
                vb.pp(PEFT_ROOT).pp(path_of(&name)),
            )?;
            adapted.insert(
                name,
                Adapted { slots, adapter: LowRank { drop_p: lora.drop_p, ..adapter } },
            );
        }
        Ok((Self { base, lora, layers: adapted, whole, frozen: BTreeMap::new() }, variables))
    }

    fn install(mut self, variables: &VarMap) -> Result<Self> {
        let existing = self.base.variables()?;
        let trained: HashSet<_> =
            self.whole.iter().map(|name| Slot::id_of(&existing[name])).collect();
        if trained.iter().any(|&id| frozen::has_optimizer(id)) {
            warn(
                "an optimizer holds the model already, and will not train its new adapters: build one now",
            );
        }
        let mut pins = Vec::new();
        for (name, var) in existing.iter().filter(|(_, var)| !trained.contains(&Slot::id_of(var))) {
            self.frozen.insert(name.clone(), fingerprint(var)?);
            pins.push(Hold::of_adapters(Slot::id_of(var)));
        }
        let pins: Arc<[Hold]> = pins.into();
        for Adapted { slots, adapter } in self.layers.values() {
            let attached = Arc::new(LowRank { _pins: pins.clone(), ..adapter.clone() });
            slots.iter().for_each(|slot| slot.set_adapter(Some(attached.clone())));
        }
        lock(self.base.varmap.data()).extend(lock(variables.data()).drain());
        Ok(self)
    }
}

/// The variables of [`Lora::also_train`], which must take in all that is new.
fn trained_whole(
    base: &Base,
    lora: &Lora,
    variables: &BTreeMap<String, Var>,
) -> Result<Vec<String>> {
    let in_module = |module: &String| variables.keys().any(|name| peft::is_in_module(name, module));
    if let Some(module) = lora.also_trained.iter().find(|module| !in_module(module)) {
        let expected = "the end of the path of a module whose tensors are variables";
        return Err(Error::invalid("a module to train whole", module, expected));
    }
    let is_whole =
        |name: &String| lora.also_trained.iter().any(|module| peft::is_in_module(name, module));
    let report = base.files.as_ref().map(|files| files.report());
    if let Some(name) = report.iter().flat_map(|own| &own.initialized).find(|name| !is_whole(name))
    {
        let reason = "it is new, and would stay random under adapters: name its module in `Lora::also_train`";
        return Err(Error::mismatch(name, reason));
    }
    if let Some(name) = report
        .iter()
        .flat_map(|own| &own.loaded)
        .find(|name| is_whole(name) && !variables.contains_key(*name))
    {
        return Err(Error::mismatch(
            name,
            "it is to train whole, but is a constant: pass it to `allow_new`",
        ));
    }
    Ok(variables.keys().filter(|name| is_whole(name)).cloned().collect())
}

fn no_layer(target: Option<&String>, candidates: &[String]) -> Error {
    let expected = if candidates.is_empty() {
        "a Linear layer of `msamp::nn`, of which none is known: for a model of constants, pass its `Pretrained`".to_owned()
    } else {
        format!("the weight of a Linear layer: {}", list(candidates))
    };
    match target {
        Some(target) => Error::invalid("a LoRA target", target, expected),
        None => Error::invalid("what the adapters' filter matches", "nothing", expected),
    }
}

impl std::fmt::Debug for Adapters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Adapters")
            .field("lora", &self.lora)
            .field("layers", &self.layers.len())
            .finish()
    }
}
