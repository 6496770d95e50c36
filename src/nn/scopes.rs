use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;

use crate::autograd::modes::{self, Fp8Constants, GENERATOR, Generator, Modes};
use crate::backend::{self, HOST};
use crate::error::Error;
use crate::fp8::Recipe;
use crate::param::{self, Origin, Role, Slot};

thread_local! {
    /// The first failure inside `frozen_as_fp8`, which `Linear::new` has no way to return.
    static FREEZING_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// Runs `work` in evaluation mode on this thread: the layers and ops of `nn` build no graph, and
/// keep nothing for backward. It turns off the dropout of [`Adapters`](crate::Adapters). Other dropout
/// and batch norm follow their `train` flag.
///
/// Among rayon tasks, see [`isolated`].
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module};
/// # let varmap = nn::VarMap::new();
/// # let layer = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
/// let y = nn::no_grad(|| layer.forward(&x))?;
/// assert!(!y.track_op());
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.no_grad = true, work)
}

/// Runs `work` on this thread with converted layers multiplying by their master weights, and no
/// operand rounded to FP8. The results are those of the model exported in F32.
///
/// It does not stop gradients, so evaluate inside [`no_grad`] as well. A layer from
/// [`frozen_as_fp8`] has no master, and uses its FP8 weight, as a quantized one uses its own. A sharded one fails with
/// [`Error::ShardedInFullPrecision`].
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module};
/// # let varmap = nn::VarMap::new();
/// # let layer = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
/// let (_, optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
/// let y = nn::no_grad(|| nn::full_precision(|| layer.forward(&x)))?;
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn full_precision<R>(work: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.full_precision = true, work)
}

/// Runs `work` on this thread with converted layers keeping about four digits in forward, and their recipe in
/// backward. It is for a loss that takes small differences of outputs, which eight bits would drown.
///
/// It is faster than [`full_precision`], and keeps less for backward. On a GPU, the two are the same. What that
/// says of rounded constants and of sharded layers holds here too.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module, Optimizer};
/// # let varmap = nn::VarMap::new();
/// # let layer = nn::linear(2, 2, nn::VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// # let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu)?;
/// let (_, mut optimizer) = msamp::initialize(&varmap, None, msamp::OptLevel::O2)?;
/// let y = nn::precise_forward(|| layer.forward(&x))?;
/// optimizer.backward_step(&y.sqr()?.mean_all()?)?;
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn precise_forward<R>(work: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.precise_forward = true, work)
}

/// Runs `work` on this thread with all [`Adapters`](crate::Adapters) switched off, so that it computes the
/// model as it was when they were attached. That is the reference model of DPO and its like.
///
/// Modules that train whole, and batch norm's statistics, have their original values too. A cache of
/// [`kv_cache`](super::kv_cache) holds what the model gave when it was filled, so do not share one across
/// this call.
pub fn without_adapters<R>(work: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.without_adapters = true, work)
}

/// Seeds this thread's dropout masks. Checkpoints save and restore the generator.
pub fn seed_dropout(seed: u64) {
    GENERATOR.set(Generator::seeded(seed));
}

/// Runs `task` as if on a thread of its own: outside any [`no_grad`] or [`full_precision`], and with
/// dropout seeded by `seed`. The thread's own modes and generator come back afterwards.
///
/// A rayon worker that waits runs other tasks meanwhile, on the same thread. The layers of `nn`, the
/// optimizers and [`backward`](crate::backward) keep those tasks apart. Your own `par_iter`, and
/// candle's `matmul`, convolutions and `backward`, cannot: if tasks call them directly, wrap each
/// task in this.
pub fn isolated<R>(seed: u64, task: impl FnOnce() -> R) -> R {
    modes::isolated(Modes::default(), Generator::seeded(seed), task)
}

/// Runs `build` so that [`linear`](fn@super::linear), its variants and [`embedding`](fn@super::embedding)
/// fetch their weights as F16, while the layers keep their builder's dtype, F32 or BF16.
///
/// A table then takes two bytes a value, and is updated with stochastic rounding; one that is BF16 stays
/// so. A Linear starts out as the master that [`initialize`](crate::initialize) would make, so a model
/// never exists in full precision. As after `initialize`, only the optimizers of [`optim`](crate::optim)
/// may step these weights. [`frozen_as_fp8`] comes first for a Linear.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module};
/// let varmap = nn::VarMap::new();
/// let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
/// let table = nn::weights_in_f16(|| nn::embedding(100, 8, vb))?;
/// assert_eq!(table.embeddings().dtype(), DType::F16);
/// assert_eq!(table.forward(&Tensor::new(&[3u32], &Device::Cpu)?)?.dtype(), DType::F32);
/// # Ok::<(), msamp::Error>(())
/// ```
pub fn weights_in_f16<R>(build: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.f16_weights = true, build)
}

/// Runs `build` so that its layers keep F32 constants in 16 bits wherever that changes no value, as with
/// weights that were published in BF16. Generation then reads half the bytes.
pub(crate) fn compact_constants<R>(build: impl FnOnce() -> R) -> R {
    modes::with(|modes| modes.compact_constants = true, build)
}

fn compacted(weight: &Tensor) -> crate::Result<Option<Tensor>> {
    let is_wanted = modes::current().compact_constants && backend::serves(weight.device());
    if !is_wanted || weight.track_op() || weight.dtype() != DType::F32 {
        return Ok(None);
    }
    backend::of(weight.device())?.exactly_in_16_bits(weight)
}

/// The weight that `fetch` gets from `vb`, in F16 under [`weights_in_f16`]. The slot that remembers the
/// layer's dtype must live until the layer has joined it.
pub(super) fn fetch_weight(
    vb: &VarBuilder,
    role: Role,
    fetch: impl FnOnce(VarBuilder) -> candle_core::Result<Tensor>,
) -> candle_core::Result<(Tensor, Option<Arc<Slot>>)> {
    let stored = match (role, vb.dtype()) {
        _ if !modes::current().f16_weights => None,
        (Role::Linear, _) if modes::current().fp8_constants.is_some() => None,
        (Role::Table, DType::BF16) => Some(DType::BF16),
        (_, DType::F32 | DType::BF16) => Some(DType::F16),
        _ => None,
    };
    let (weight, served) = param::fetch::of_layer(role, vb.dtype(), || {
        fetch(vb.to_dtype(stored.unwrap_or(vb.dtype())))
    });
    let weight = weight?;
    if served.is_some() {
        return Ok((weight, served));
    }
    let stays_whole = role == Role::Table || modes::current().fp8_constants.is_none();
    if stays_whole && let Some(compact) = compacted(&weight)? {
        Origin::note_compacted(weight.id(), compact.id());
        let slot = Slot::join_as(&compact, role, Some(vb.dtype()));
        return Ok((compact, Some(slot)));
    }
    let slot = stored.map(|_| Slot::join_as(&weight, role, Some(vb.dtype())));
    Ok((weight, slot))
}

/// Runs `build` so that each [`Linear`](super::Linear) it makes from a constant (not a variable)
/// keeps that weight in FP8 alone, at one byte a value.
///
/// With [`Pretrained::constants`](crate::Pretrained::constants), one layer at a time exists in full
/// precision. A head that is tied to an existing embedding keeps its weight as it is. These layers always
/// use the fastest GEMM and one scale for each tensor. For another [`Recipe`], use [`frozen_as_fp8_with`].
///
/// [`Pretrained::hold_as`](crate::Pretrained::hold_as) has formats that are more accurate, or smaller. A weight that it
/// holds keeps its format here.
///
/// # Errors
/// Those of `build`, and that of the first weight that could not be cast.
pub fn frozen_as_fp8<R>(build: impl FnOnce() -> crate::Result<R>) -> crate::Result<R> {
    freezing(None, build)
}

/// [`frozen_as_fp8`] for layers that multiply by `recipe`.
pub fn frozen_as_fp8_with<R>(
    recipe: Recipe,
    build: impl FnOnce() -> crate::Result<R>,
) -> crate::Result<R> {
    freezing(Some(recipe), build)
}

fn freezing<R>(
    chosen: Option<Recipe>,
    build: impl FnOnce() -> crate::Result<R>,
) -> crate::Result<R> {
    backend::of(&HOST)?;
    let outer = FREEZING_ERROR.take();
    let built = modes::with(|modes| modes.fp8_constants = Some(Fp8Constants { chosen }), build);
    FREEZING_ERROR.replace(outer).map_or(built, Err)
}

pub(super) fn fail_freezing(error: Error) {
    FREEZING_ERROR.with_borrow_mut(|first| {
        first.get_or_insert(error);
    });
}
