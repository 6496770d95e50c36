//! RMS norm and layer norm on the device, and the column sums that parameters' gradients are.

use candle_core::{DType, Storage, Tensor};

use super::{Floats, RUN, WARP, launch, output, vector};
use crate::backend::tensors::untracked;
use crate::error::Result;

/// What a forward keeps for its backward.
pub(super) struct DeviceNorm {
    x: Floats,
    weight: Tensor,
    /// Two F32 for each row.
    statistics: Tensor,
    remove_mean: bool,
}

impl DeviceNorm {
    pub fn forward(
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        eps: f32,
        remove_mean: bool,
    ) -> Result<(Storage, Self)> {
        let x = Floats::new(x)?;
        let (weight, y) = (vector(weight, x.width)?, x.allocate_alike()?);
        let bias = bias.map(|bias| vector(bias, x.width)).transpose()?;
        let statistics = output(x.device(), DType::F32, &[x.rows, 2])?;
        // SAFETY: `y` is like `x`, the vectors have its width, and the statistics its rows.
        unsafe {
            launch(
                x.device(),
                "norm_forward",
                x.rows * WARP,
                &[
                    &x.values,
                    &x.encoding,
                    &x.rows,
                    &x.width,
                    &weight,
                    &bias,
                    &eps,
                    &remove_mean,
                    &y,
                    &statistics,
                ],
            )
        }?;
        Ok((y, Self { x, weight, statistics, remove_mean }))
    }

    pub fn input_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        let Self { x, weight, statistics, remove_mean } = self;
        let (dy, dx) = (x.alike(dy)?, x.allocate_alike()?);
        // SAFETY: as in `forward`, and `dy` and `dx` are like `x`.
        unsafe {
            launch(
                x.device(),
                "norm_backward",
                x.rows * WARP,
                &[
                    &x.values,
                    &dy,
                    &x.encoding,
                    &x.rows,
                    &x.width,
                    weight,
                    statistics,
                    remove_mean,
                    &dx,
                ],
            )
        }?;
        Ok(untracked(dx, dy.dims()))
    }

    /// In F32.
    pub fn weight_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        sum_columns(Floats::new(&self.x.alike(dy)?)?, Some(self))
    }
}

/// The sum of the rows of `dy`, in F32: the gradient of a bias.
pub(super) fn column_sums(dy: &Tensor) -> Result<Tensor> {
    sum_columns(Floats::new(dy)?, None)
}

/// The input of `norm`, if given, must be like `dy`.
fn sum_columns(dy: Floats, norm: Option<&DeviceNorm>) -> Result<Tensor> {
    const STRIP: usize = 32;
    let (strips, device) = (dy.rows.div_ceil(STRIP), dy.device());
    if dy.values.elem_count() == 0 {
        return Ok(Tensor::zeros(dy.width, DType::F32, device)?);
    }
    let (x, statistics) = norm.map(|norm| (norm.x.values.clone(), norm.statistics.clone())).unzip();
    let of_strip = output(device, DType::F32, &[strips, dy.width])?;
    // SAFETY: `x` is like `dy`, and there is a row of sums for each strip.
    unsafe {
        launch(
            device,
            "sum_columns",
            strips * dy.width.div_ceil(RUN),
            &[&dy.values, &x, &statistics, &dy.encoding, &dy.rows, &dy.width, &STRIP, &of_strip],
        )
    }?;
    Ok(of_strip.sum(0)?)
}
