use std::cell::RefCell;

use crate::autograd::modes::{
    self, FREEZING, FULL_PRECISION, Freezing, GENERATOR, Generator, NO_GRAD,
};
use crate::backend::{self, HOST};
use crate::error::Error;
use crate::fp8::Recipe;
use crate::sync;

thread_local! {
    /// The first failure inside `frozen_as_fp8`, which `Linear::new` has no way to return.
    static FREEZING_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// Runs `work` in evaluation mode on this thread: the layers and ops of `nn` build no graph, and
/// keep nothing for backward. It does not switch dropout or batch norm; their `train` flag does.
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
    sync::with(&NO_GRAD, true, work)
}

/// Runs `work` on this thread with converted layers multiplying by their master weights, and no
/// operand rounded to FP8. The results are those of the model exported in F32.
///
/// It does not stop gradients, so evaluate inside [`no_grad`] as well. A layer from
/// [`frozen_as_fp8`] has no master, and uses its FP8 weight. A sharded one fails with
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
    sync::with(&FULL_PRECISION, true, work)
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
    modes::isolated(Generator::seeded(seed), task)
}

/// Runs `build` so that each [`Linear`](super::Linear) it makes from a constant (not a variable)
/// keeps that weight in FP8 alone, at one byte a value.
///
/// With [`streaming_var_builder`](super::streaming_var_builder), one layer at a time exists in
/// full precision. A head that is tied to an existing embedding keeps its weight as it is. These layers
/// always use the fastest GEMM, as `initialize` does not see them. One under a
/// [`LoraLinear`](super::LoraLinear) follows its adapter's [`Recipe`], but its weight keeps one scale:
/// [`frozen_as_fp8_with`] sets the recipe from the start.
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
    let built = sync::with(&FREEZING, Some(Freezing { chosen }), build);
    FREEZING_ERROR.replace(outer).map_or(built, Err)
}

pub(super) fn fail_freezing(error: Error) {
    FREEZING_ERROR.with_borrow_mut(|first| {
        first.get_or_insert(error);
    });
}
