//! Softmax and cross-entropy on the device. The width must not be zero.

use candle_core::{DType, Storage, Tensor};

use super::{Floats, WARP, launch, output, vector};
use crate::backend::tensors::{converted, untracked};
use crate::error::{Error, Result};

pub(super) fn forward(x: &Tensor) -> Result<Storage> {
    let x = Floats::new(x)?;
    let y = x.allocate_alike()?;
    // SAFETY: `y` is like `x`.
    unsafe {
        launch(
            x.device(),
            "softmax_forward",
            x.rows * WARP,
            &[&x.values, &x.encoding, &x.rows, &x.width, &y],
        )
    }?;
    Ok(y)
}

pub(super) fn backward(y: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let y = Floats::new(y)?;
    let (dy, dx) = (y.alike(dy)?, y.allocate_alike()?);
    // SAFETY: `dy` and `dx` are like `y`.
    unsafe {
        launch(
            y.device(),
            "softmax_backward",
            y.rows * WARP,
            &[&y.values, &dy, &y.encoding, &y.rows, &y.width, &dx],
        )
    }?;
    Ok(untracked(dx, dy.dims()))
}

/// What a forward keeps for its backward.
pub(super) struct CrossEntropy {
    logits: Floats,
    targets: Tensor,
    counted: Tensor,
    normalizers: Tensor,
    divisor: Tensor,
}

impl CrossEntropy {
    /// The mean loss in F32, over the rows whose target is not `ignored`. A target out of range
    /// makes it NaN, and its gradient too.
    pub fn forward(
        logits: &Tensor,
        targets: &Tensor,
        ignored: Option<i64>,
    ) -> Result<(Tensor, Self)> {
        let logits = Floats::new(logits)?;
        let (rows, device) = (logits.rows, logits.device());
        if logits.width == 0 {
            return Err(Error::invalid("the number of classes", 0, "at least 1"));
        }
        let targets = converted(targets, DType::I64)?.to_device(device)?.reshape(rows)?;
        let of_row = |count: usize| output(device, DType::F32, &[rows, count]);
        let (losses, counted, normalizers) = (of_row(1)?, of_row(1)?, of_row(2)?);
        // SAFETY: each row has a target and a place in each output, and is not empty.
        unsafe {
            launch(
                device,
                "cross_entropy_forward",
                rows * WARP,
                &[
                    &logits.values,
                    &logits.encoding,
                    &rows,
                    &logits.width,
                    &targets,
                    &ignored.is_some(),
                    &ignored.unwrap_or(0),
                    &losses,
                    &counted,
                    &normalizers,
                ],
            )
        }?;
        let divisor = counted.sum_all()?.maximum(1f32)?;
        let loss = losses.sum_all()?.div(&divisor)?;
        Ok((loss, Self { logits, targets, counted, normalizers, divisor }))
    }

    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let Self { logits, targets, counted, normalizers, divisor } = self;
        let (factor, dx) = (vector(dy, 1)?.broadcast_div(divisor)?, logits.allocate_alike()?);
        // SAFETY: as in `forward`, and `dx` is like the logits.
        unsafe {
            launch(
                logits.device(),
                "cross_entropy_backward",
                logits.rows * WARP,
                &[
                    &logits.values,
                    &logits.encoding,
                    &logits.rows,
                    &logits.width,
                    targets,
                    counted,
                    normalizers,
                    &factor,
                    &dx,
                ],
            )
        }?;
        Ok(untracked(dx, logits.values.dims()))
    }
}
