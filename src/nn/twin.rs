//! For candle's layers that hide their tensors: noting them as a layer is built, so that a twin can
//! be built from their F32 forms.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::adapter::{in_use, is_substituted};
use super::derived::Sources;
use super::precision::is_16_bit;
use super::working_dtype;
use crate::sync::lock;

struct Blueprint<L> {
    tensors: HashMap<String, Tensor>,
    build: Box<dyn Fn(VarBuilder) -> Result<L> + Send + Sync>,
}

pub(super) struct Twin<L> {
    /// `None` for a layer that came ready-made.
    blueprint: Option<Blueprint<L>>,
    pub sources: Sources,
}

impl<L> Twin<L> {
    pub fn unknown() -> Arc<Self> {
        Arc::new(Self { blueprint: None, sources: Sources::default() })
    }

    /// `build(vb)`, and its twin.
    pub fn record(
        vb: VarBuilder,
        build: impl Fn(VarBuilder) -> Result<L> + Send + Sync + 'static,
    ) -> Result<(L, Arc<Self>)> {
        let (layer, tensors) = recorded(vb, &build)?;
        let sources = Sources::of(tensors.values());
        Ok((
            layer,
            Arc::new(Self {
                blueprint: Some(Blueprint { tensors, build: Box::new(build) }),
                sources,
            }),
        ))
    }

    /// The layer in at least F32 and with the tensors that are in use, unless it is that already. Gradients
    /// flow through it to those tensors.
    pub fn rebuilt(&self) -> Result<Option<L>> {
        let Some(Blueprint { tensors, build }) = &self.blueprint else { return Ok(None) };
        let Some(other) =
            tensors.values().find(|tensor| is_16_bit(tensor) || is_substituted(tensor))
        else {
            return Ok(None);
        };
        let tensors = tensors.iter().map(|(name, tensor)| (name.clone(), in_use(tensor))).collect();
        build(VarBuilder::from_tensors(tensors, working_dtype(other), other.device())).map(Some)
    }
}

/// `build(vb)`, and the tensors that it took, by their names.
pub(super) fn recorded<L>(
    vb: VarBuilder,
    build: impl FnOnce(VarBuilder) -> Result<L>,
) -> Result<(L, HashMap<String, Tensor>)> {
    let (seen, dtype, device) = (Mutex::default(), vb.dtype(), vb.device().clone());
    let recorder = Recorder { source: vb, seen: &seen };
    let layer = build(VarBuilder::from_backend(Box::new(recorder), dtype, device))?;
    let tensors = std::mem::take(&mut *lock(&seen));
    Ok((layer, tensors))
}

impl<L> std::fmt::Debug for Twin<L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Twin").finish_non_exhaustive()
    }
}

struct Recorder<'a> {
    source: VarBuilder<'a>,
    seen: &'a Mutex<HashMap<String, Tensor>>,
}

impl Recorder<'_> {
    fn noted(&self, name: &str, tensor: Tensor) -> Tensor {
        lock(self.seen).insert(name.to_owned(), tensor.clone());
        tensor
    }
}

impl SimpleBackend for Recorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor> {
        Ok(self.noted(name, self.source.get_with_hints_dtype(shape, name, init, dtype)?))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        Ok(self.noted(name, self.source.get_unchecked_dtype(name, dtype)?))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.contains_tensor(name)
    }
}
