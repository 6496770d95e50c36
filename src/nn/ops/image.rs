//! Pooling and upsampling of `[batch, channels, ..]`, with right gradients.

use candle_core::{DType, Result, Tensor, ToUsize2};

use super::masked;
use crate::autograd::graph;
use crate::backend::{HOST, Resampling, Taps};
use crate::error::Error;
use crate::nn::precision::in_f32;
use crate::nn::{attach_fused, ops_for, require_float};

/// The largest value of each window of `[batch, channels, height, width]`. Windows may overlap.
///
/// As in PyTorch, the first of equal values gets the whole gradient, and NaN wins.
pub fn max_pool2d(xs: &Tensor, kernel: impl ToUsize2, stride: impl ToUsize2) -> Result<Tensor> {
    let map = pooling(xs, kernel.to_usize2(), stride.to_usize2())?;
    let dims = output_dims(xs, &map)?;
    match ops_for(&[xs])?.max_pool(xs, &map)? {
        Some(op) => attach_fused("max-pool", &[Some(xs)], &dims, op),
        None => composed_max(xs, &map)?.reshape(dims).map(graph::finish),
    }
}

/// The mean of each window of `[batch, channels, height, width]`. Windows may overlap.
pub fn avg_pool2d(xs: &Tensor, kernel: impl ToUsize2, stride: impl ToUsize2) -> Result<Tensor> {
    resample(xs, pooling(xs, kernel.to_usize2(), stride.to_usize2())?)
}

/// Resizes `[batch, channels, length]` to any length, by the nearest value.
pub fn upsample_nearest1d(xs: &Tensor, target_size: usize) -> Result<Tensor> {
    xs.dims3()?;
    upsample_nearest2d(&xs.unsqueeze(2)?, 1, target_size)?.squeeze(2)
}

/// Resizes `[batch, channels, height, width]` to any size, by the nearest value.
pub fn upsample_nearest2d(xs: &Tensor, target_h: usize, target_w: usize) -> Result<Tensor> {
    let (_, _, height, width) = xs.dims4()?;
    resample(xs, Resampling { rows: nearest(height, target_h)?, cols: nearest(width, target_w)? })
}

/// Resizes `[batch, channels, height, width]` bilinearly, as PyTorch's `interpolate` does.
pub fn upsample_bilinear2d(
    xs: &Tensor,
    target_h: usize,
    target_w: usize,
    align_corners: bool,
) -> Result<Tensor> {
    let (_, _, height, width) = xs.dims4()?;
    let axis =
        |inputs, outputs| linear(inputs, outputs, inputs as f64 / outputs as f64, align_corners);
    resample(xs, Resampling { rows: axis(height, target_h)?, cols: axis(width, target_w)? })
}

/// [`upsample_bilinear2d`] by factors. The sizes are rounded down, and the factors place the samples.
pub fn upsample_bilinear2d_with_scale(
    xs: &Tensor,
    scale_h: f64,
    scale_w: f64,
    align_corners: bool,
) -> Result<Tensor> {
    let (_, _, height, width) = xs.dims4()?;
    let axis = |inputs: usize, scale: f64| {
        let outputs = (inputs as f64 * scale) as usize;
        linear(inputs, outputs, if outputs == inputs { 1.0 } else { 1.0 / scale }, align_corners)
    };
    resample(xs, Resampling { rows: axis(height, scale_h)?, cols: axis(width, scale_w)? })
}

fn pooling(xs: &Tensor, kernel: (usize, usize), stride: (usize, usize)) -> Result<Resampling> {
    let (_, _, height, width) = xs.dims4()?;
    Ok(Resampling {
        rows: windows(height, kernel.0, stride.0)?,
        cols: windows(width, kernel.1, stride.1)?,
    })
}

/// Every whole window of `size`, each as a mean.
pub(super) fn windows(inputs: usize, size: usize, stride: usize) -> crate::Result<Taps> {
    if !(1..=inputs).contains(&size) || stride == 0 {
        let found = format!("{size} with a stride of {stride}");
        return Err(Error::invalid(
            "the window",
            found,
            format!("from 1 to {inputs}, with a stride above 0"),
        ));
    }
    let positions = (0..=inputs - size).step_by(stride).flat_map(|first| first..first + size);
    Ok(Taps {
        inputs,
        per_output: size,
        all: positions.map(|at| (at, 1.0 / size as f64)).collect(),
    })
}

fn require_sizes(inputs: usize, outputs: usize) -> crate::Result<()> {
    const LONGEST: usize = 1 << 31;
    if inputs == 0 || !(1..=LONGEST).contains(&outputs) {
        let found = format!("from {inputs} to {outputs}");
        return Err(Error::invalid("the resizing", found, "between sizes from 1 to 2^31"));
    }
    Ok(())
}

fn nearest(inputs: usize, outputs: usize) -> crate::Result<Taps> {
    require_sizes(inputs, outputs)?;
    let step = inputs as f64 / outputs as f64;
    let tap = |at: usize| (((at as f64 * step) as usize).min(inputs - 1), 1.0);
    Ok(Taps { inputs, per_output: 1, all: (0..outputs).map(tap).collect() })
}

/// `step` is the distance between samples, unless the corners are aligned.
fn linear(inputs: usize, outputs: usize, step: f64, align_corners: bool) -> crate::Result<Taps> {
    require_sizes(inputs, outputs)?;
    let last = inputs - 1;
    let taps = |at: usize| {
        let position = if align_corners {
            (at * last) as f64 / (outputs - 1).max(1) as f64
        } else {
            ((at as f64 + 0.5) * step - 0.5).max(0.0)
        };
        let (before, share) = ((position as usize).min(last), position.fract());
        [(before, 1.0 - share), ((before + 1).min(last), share)]
    };
    Ok(Taps { inputs, per_output: 2, all: (0..outputs).flat_map(taps).collect() })
}

fn output_dims(xs: &Tensor, map: &Resampling) -> Result<Vec<usize>> {
    require_float(xs)?;
    let (batch, channels, height, width) = xs.dims4()?;
    if u32::try_from(height * width).is_err() {
        return Err(Error::too_large(
            "the number of an image's pixels",
            height.saturating_mul(width),
            "2^32",
        )
        .into());
    }
    Ok(vec![batch, channels, map.rows.outputs(), map.cols.outputs()])
}

fn resample(xs: &Tensor, map: Resampling) -> Result<Tensor> {
    let dims = output_dims(xs, &map)?;
    match ops_for(&[xs])?.resample(xs, &map)? {
        Some(op) => attach_fused("resample", &[Some(xs)], &dims, op),
        None => in_f32([xs], |[x]| composed_sum(&composed_sum(x, 2, &map.rows)?, 3, &map.cols)),
    }
}

/// `x` with `dim` split in two: the outputs, and the taps of each.
pub(super) fn gather_taps(x: &Tensor, dim: usize, taps: &Taps) -> Result<Tensor> {
    let positions = Tensor::from_iter(taps.all.iter().map(|&(at, _)| at as i64), x.device())?;
    let dims =
        [&x.dims()[..dim], &[taps.outputs(), taps.per_output], &x.dims()[dim + 1..]].concat();
    x.contiguous()?.index_select(&positions, dim)?.reshape(dims)
}

fn composed_sum(x: &Tensor, dim: usize, taps: &Taps) -> Result<Tensor> {
    let mut dims = vec![1; x.rank() + 1];
    (dims[dim], dims[dim + 1]) = (taps.outputs(), taps.per_output);
    let weights = Tensor::from_iter(taps.all.iter().map(|&(_, weight)| weight), &HOST)?;
    let weights = weights.to_dtype(x.dtype())?.to_device(x.device())?.reshape(dims)?;
    gather_taps(x, dim, taps)?.broadcast_mul(&weights)?.sum(dim + 1)
}

fn composed_max(xs: &Tensor, map: &Resampling) -> Result<Tensor> {
    in_f32([xs], |[x]| {
        let windows = gather_taps(&gather_taps(x, 3, &map.cols)?, 2, &map.rows)?;
        let windows = windows.transpose(3, 4)?.flatten_from(4)?;
        let values = windows.detach();
        let ranked = masked(&values, &values.ne(&values)?, f64::INFINITY)?;
        // A GPU's `argmax` takes any of equal values. Counting down makes the first the largest.
        let size = windows.dim(4)?;
        let countdown = Tensor::from_iter((1..=size as u32).rev(), x.device())?;
        let is_largest = ranked.broadcast_eq(&ranked.max_keepdim(4)?)?.to_dtype(DType::U32)?;
        let order = is_largest.broadcast_mul(&countdown)?;
        let loses = order.broadcast_ne(&order.max_keepdim(4)?)?;
        masked(&windows, &loses, 0.0)?.sum(4)
    })
}
