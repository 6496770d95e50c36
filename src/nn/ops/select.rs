//! Scattering, sliding windows and extremes, with right gradients.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

use super::image::{gather_taps, windows};
use super::masked;
use crate::autograd::graph::{self, Backward};
use crate::backend::tensors;
use crate::nn::ops_for;
use crate::nn::precision::{in_f32, widened};

/// `base`, with each value of `source` written along `dim` at its entry of `index`.
///
/// Where indexes repeat, the last value stays, and only that gets a gradient.
pub fn scatter<D: Dim>(base: &Tensor, index: &Tensor, source: &Tensor, dim: D) -> Result<Tensor> {
    let (dim, index) = (dim.to_index(base.shape(), "scatter")?, index.contiguous()?);
    let targets = index.clone();
    let backward = move |Backward { dy, .. }: Backward| {
        if let Some(gradients) = ops_for(&[dy])?.scatter_gradients(dy, &index, dim)? {
            return Ok(gradients.map(Some).into());
        }
        // Scattering each value's position, from 1, shows which were kept.
        let mut dims = vec![1; index.rank()];
        dims[dim] = index.dim(dim)?;
        let positions = Tensor::arange(1, dims[dim] as u32 + 1, dy.device())?.reshape(dims)?;
        let positions = positions.broadcast_as(index.shape())?.contiguous()?;
        let kept =
            Tensor::zeros(dy.shape(), DType::U32, dy.device())?.scatter(&index, &positions, dim)?;
        let overwritten = kept.gather(&index, dim)?.ne(&positions)?;
        let for_source = masked(&dy.contiguous()?.gather(&index, dim)?, &overwritten, 0.0)?;
        Ok(vec![Some(masked(dy, &kept.ne(0u32)?, 0.0)?), Some(for_source)])
    };
    // Writing into the node's own copy of the base saves a second copy.
    let copy = (tensors::copied_storage(base)?, base.dims());
    let y = graph::attach("scatter", &[Some(base), Some(source)], copy, backward)?;
    y.detach().scatter_set(&targets, &source.detach().contiguous()?, dim)?;
    Ok(y)
}

/// `base`, with each value of `source` added along `dim` at its entry of `index`. It sums in f32.
pub fn scatter_add<D: Dim>(
    base: &Tensor,
    index: &Tensor,
    source: &Tensor,
    dim: D,
) -> Result<Tensor> {
    let (dim, index) = (dim.to_index(base.shape(), "scatter-add")?, index.contiguous()?);
    let added = widened(&source.detach())?.contiguous()?;
    let y = widened(&base.detach())?.scatter_add(&index, &added, dim)?.to_dtype(base.dtype())?;
    let dtype = source.dtype();
    let backward = move |Backward { dy, .. }: Backward| {
        Ok(vec![Some(dy.clone()), Some(dy.contiguous()?.gather(&index, dim)?.to_dtype(dtype)?)])
    };
    attached("scatter-add", [base, source], y, backward)
}

/// A copy of `y` that depends on `inputs`.
fn attached<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    y: Tensor,
    backward: impl Fn(Backward) -> crate::Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.into_iter().any(graph::tracks) {
        return Ok(y);
    }
    Ok(graph::attach(name, &inputs.map(Some), (tensors::copied_storage(&y)?, y.dims()), backward)?)
}

/// Every window of `size` along `dim`, `step` apart, with its values in a new last dimension.
pub fn unfold<D: Dim>(xs: &Tensor, dim: D, size: usize, step: usize) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "unfold")?;
    let taps = windows(xs.dim(dim)?, size, step)?;
    let order: Vec<_> = (0..=xs.rank()).filter(|&own| own != dim + 1).chain([dim + 1]).collect();
    in_f32([xs], |[x]| gather_taps(x, dim, &taps)?.permute(order))
}

/// The largest values along `dim`, which is removed. Equal values share the gradient, as in
/// PyTorch's `amax`.
pub fn max<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "max")?;
    shared_among_ties(xs, dim, xs.detach().max_keepdim(dim)?)
}

/// [`max`] for the smallest values.
pub fn min<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "min")?;
    shared_among_ties(xs, dim, xs.detach().min_keepdim(dim)?)
}

fn shared_among_ties(xs: &Tensor, dim: usize, extreme: Tensor) -> Result<Tensor> {
    let (x, y) = (xs.detach(), extreme.squeeze(dim)?);
    let backward = move |Backward { dy, .. }: Backward| {
        let dy = widened(dy)?.unsqueeze(dim)?;
        let ties = x.broadcast_eq(&extreme)?.to_dtype(dy.dtype())?;
        let share = (dy / ties.sum_keepdim(dim)?)?;
        Ok(vec![Some(ties.broadcast_mul(&share)?.to_dtype(x.dtype())?)])
    };
    attached("extreme", [xs], y, backward)
}
