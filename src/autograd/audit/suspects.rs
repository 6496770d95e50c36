//! The nodes that have the shape and the values of a method whose gradient may be wrong.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use candle_core::{DType, Tensor};

use crate::autograd::graph;
use crate::backend::{HOST, tensors};
use crate::error::Result;
use crate::fp8::NoiseKey;

/// A node, with a gradient to try it on.
pub(super) struct Suspect<'a> {
    pub method: &'static str,
    pub input: &'a Tensor,
    pub output: &'a Tensor,
    pub dy: Tensor,
    /// What `dy` should give the input.
    pub dx: Tensor,
    /// Whether the fault is to overwrite the input's gradient. `dy` is then zero, and `dx` should stay.
    pub overwrites: bool,
    /// Whether `dx` is instead what the fault gives, because several gradients would be right.
    pub is_of_fault: bool,
}

/// Calls `visit` with each suspect among the sorted `nodes`, the nearest to the variables first.
pub(super) fn for_each<'a>(
    nodes: &[&'a Tensor],
    mut visit: impl FnMut(Suspect<'a>) -> Result<()>,
) -> Result<()> {
    let (mut shapes, mut views) = (HashSet::<&[usize]>::new(), HashMap::<_, Vec<&Tensor>>::new());
    let mut reductions = HashSet::new();
    let has_values = |node: &&&Tensor| node.elem_count() > 0 && node.dtype().is_float();
    for &output in nodes.iter().rev().filter(has_values).filter(|node| !graph::is_mirror(node)) {
        let sharers = views.entry(tensors::storage_address(output)).or_default();
        // Finding a node's input walks its whole graph, so the shapes must promise something first.
        let is_promising = match sharers.is_empty() {
            true => shapes.iter().any(|input| is_resampling(input, output.dims())),
            false => sharers.iter().any(|input| unfolding(input, output).is_some()),
        };
        let is_view = !sharers.is_empty();
        sharers.push(output);
        shapes.insert(output.dims());
        let input = is_promising.then(|| output.sorted_nodes().get(1).copied()).flatten();
        let suspect = match input.filter(|input| input.elem_count() > 0) {
            Some(input) if is_view => as_unfold(input, output)?,
            Some(input) if !is_resampling(input.dims(), output.dims()) => None,
            Some(input) if input.elem_count() < output.elem_count() => {
                as_upsampling(input, output)?
            }
            // A softmax has such a maximum in each layer, and one stands for all.
            Some(input) if is_along_one_axis(input, output) && !reductions.insert(input.dims()) => {
                None
            }
            Some(input) => as_pooling(input, output)?,
            None => None,
        };
        suspect.map_or(Ok(()), &mut visit)?;
    }
    Ok(())
}

/// Whether pooling, or upsampling by a whole factor, could make the one shape of the other.
fn is_resampling(input: &[usize], output: &[usize]) -> bool {
    if input == output || input.len() != output.len() || input.get(..2) != output.get(..2) {
        return false;
    }
    match (input, output) {
        ([_, _, length], [_, _, new_length]) => new_length % length == 0,
        (&[_, _, height, width], &[_, _, new_height, new_width]) => {
            let factor = new_height / height;
            (new_height, new_width) == (factor * height, factor * width)
                || !(windows(height, new_height).is_empty() || windows(width, new_width).is_empty())
        }
        _ => false,
    }
}

/// The sizes of a window that fits `outputs` times into `inputs`. candle's backward fails by itself where
/// windows overlap.
fn windows(inputs: usize, outputs: usize) -> RangeInclusive<usize> {
    inputs / (outputs + 1) + 1..=inputs / outputs
}

fn is_along_one_axis(input: &Tensor, output: &Tensor) -> bool {
    let mut changed = input.dims().iter().zip(output.dims()).filter(|(before, now)| before != now);
    changed.next().is_some_and(|(_, &now)| now == 1) && changed.next().is_none()
}

pub(super) fn values_of(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensors::converted(tensor, DType::F32)?.flatten_all()?.to_vec1()?)
}

fn like(values: Vec<f32>, tensor: &Tensor) -> Result<Tensor> {
    let on_host = Tensor::from_vec(values, tensor.shape(), &HOST)?;
    Ok(on_host.to_dtype(tensor.dtype())?.to_device(tensor.device())?)
}

/// A seeded gradient, small enough for its sums to fit F16.
fn probe(len: usize) -> Vec<f32> {
    let (key, size) = (NoiseKey::new(0).named("audit"), (len as f64).sqrt().recip().max(1e-3));
    (0..len as u64).map(|at| (size * (2.0 * key.child(at).uniform() - 1.0)) as f32).collect()
}

/// The height and width of an image, or of a sequence as one row.
fn plane(tensor: &Tensor) -> [usize; 2] {
    match *tensor.dims() {
        [_, _, height, width] => [height, width],
        _ => [1, tensor.dims()[2]],
    }
}

/// The positions in the larger of two images that value `at` of the smaller one covers.
fn window(
    at: usize,
    [[height, width], [rows, cols]]: [[usize; 2]; 2],
    kernel: [usize; 2],
) -> impl Iterator<Item = usize> + Clone {
    let (image, row, col) = (at / (rows * cols), at / cols % rows, at % cols);
    let first = (image * height + row * kernel[0]) * width + col * kernel[1];
    (0..kernel[0]).flat_map(move |line| (0..kernel[1]).map(move |step| first + line * width + step))
}

fn as_pooling<'a>(input: &'a Tensor, output: &'a Tensor) -> Result<Option<Suspect<'a>>> {
    let (x, y, planes) = (values_of(input)?, values_of(output)?, [plane(input), plane(output)]);
    let [heights, widths] = [0, 1].map(|axis| windows(planes[0][axis], planes[1][axis]).rev());
    let rounding = if input.dtype().size_in_bytes() < 4 { 0.05 } else { 1e-4 };
    for kernel in heights.flat_map(|height| widths.clone().map(move |width| [height, width])) {
        let area = (kernel[0] * kernel[1]) as f32;
        let covered = |at: usize| window(at, planes, kernel);
        let is_max = |at| covered(at).map(|own| x[own]).reduce(f32::max) == Some(y[at]);
        let is_mean = |at| {
            let sum = |term: fn(f32) -> f32| covered(at).map(|own| term(x[own])).sum::<f32>();
            (sum(|value| value) - area * y[at]).abs() <= rounding * sum(f32::abs)
        };
        let (is_max, is_mean) = ((0..y.len()).all(is_max), (0..y.len()).all(is_mean));
        if !is_max && !is_mean {
            continue;
        }
        // Constant windows, as of a blank batch, fit both. candle's maximum gives each value all the gradient.
        let is_of_fault = is_max && is_mean && !is_along_one_axis(input, output);
        // candle's mean is right where the windows fill the image.
        if is_mean && !is_of_fault && x.len() == kernel[0] * kernel[1] * y.len() {
            return Ok(None);
        }
        let (mut dy, mut dx) = (probe(y.len()), vec![0.0; x.len()]);
        for (at, dy) in dy.iter_mut().enumerate() {
            let mut winners = covered(at).filter(|&own| x[own] == y[at]);
            match (winners.next(), winners.next()) {
                _ if is_of_fault => covered(at).for_each(|own| dx[own] = *dy),
                _ if !is_max => covered(at).for_each(|own| dx[own] = *dy / area),
                (Some(winner), None) => dx[winner] = *dy,
                // Equal values may share a gradient in any way.
                _ => *dy = 0.0,
            }
        }
        let method = if is_max { "max_pool2d" } else { "avg_pool2d" };
        let (dy, dx) = (like(dy, output)?, like(dx, input)?);
        return Ok(Some(Suspect { method, input, output, dy, dx, overwrites: false, is_of_fault }));
    }
    Ok(None)
}

fn as_upsampling<'a>(input: &'a Tensor, output: &'a Tensor) -> Result<Option<Suspect<'a>>> {
    let planes = [plane(output), plane(input)];
    let kernel = [0, 1].map(|axis| planes[0][axis] / planes[1][axis]);
    let (x, y) = (values_of(input)?, values_of(output)?);
    if !(0..x.len()).all(|at| window(at, planes, kernel).all(|own| y[own] == x[at])) {
        return Ok(None);
    }
    let method = if input.rank() == 3 { "upsample_nearest1d" } else { "upsample_nearest2d" };
    let (dy, dx) = (output.zeros_like()?, like(probe(x.len()), input)?);
    Ok(Some(Suspect { method, input, output, dy, dx, overwrites: true, is_of_fault: false }))
}

/// The dimension, size and step with which `unfold` gives `input` the layout of `output`.
fn unfolding(input: &Tensor, output: &Tensor) -> Option<(usize, usize, usize)> {
    // candle's rule is a reshape, which is right where the values keep their order.
    let is_reshape = input.is_contiguous() && output.is_contiguous();
    if output.rank() != input.rank() + 1 || is_reshape && input.elem_count() == output.elem_count()
    {
        return None;
    }
    (0..input.rank()).find_map(|dim| {
        let step =
            output.stride()[dim].checked_div(input.stride()[dim]).filter(|&step| step > 0)?;
        let size = output.dims()[input.rank()];
        let unfolded = input.detach().unfold(dim, size, step).ok()?;
        (unfolded.layout() == output.layout()).then_some((dim, size, step))
    })
}

fn as_unfold<'a>(input: &'a Tensor, output: &'a Tensor) -> Result<Option<Suspect<'a>>> {
    let Some((dim, size, step)) = unfolding(input, output) else { return Ok(None) };
    let positions = Tensor::arange(0, input.elem_count() as i64, &HOST)?.reshape(input.shape())?;
    let positions = positions.unfold(dim, size, step)?.flatten_all()?.to_vec1::<i64>()?;
    let (dy, mut dx) = (probe(positions.len()), vec![0.0; input.elem_count()]);
    positions.iter().zip(&dy).for_each(|(&at, dy)| dx[at as usize] += dy);
    let (dy, dx) = (like(dy, output)?, like(dx, input)?);
    Ok(Some(Suspect {
        method: "unfold",
        input,
        output,
        dy,
        dx,
        overwrites: false,
        is_of_fault: false,
    }))
}
