//! Products of F32 or BF16 views on cuBLAS, summed and stored in F32.

use candle_core::{DType, Tensor};

use super::argument::first_address;
use super::{Paths, driver};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Write {
    Replace,
    Add,
}

/// A batch of matrices, as cuBLAS takes them.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the driver reads it"))]
pub(super) struct Strided {
    pub address: u64,
    /// Whether a column's values are adjacent, and not a row's.
    pub is_transposed: bool,
    /// From one such line to the next, and from one matrix to the next.
    pub line_stride: i32,
    pub batch_stride: i64,
}

/// Row-major `out[batch, m, n]`, from `a[batch, m, k]` and `b[batch, k, n]`.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the driver reads it"))]
pub(super) struct Call {
    /// The batch, `m`, `n` and `k`.
    pub sizes: [i32; 4],
    /// `a`, `b` and `out`.
    pub matrices: [Strided; 3],
    pub is_bf16: bool,
    pub write: Write,
}

fn narrowed(size: usize) -> Result<i32> {
    i32::try_from(size).map_err(|_| Error::too_large("the side of a matrix", size, "2^31"))
}

/// `out = a b`, or `out += a b`, for matrices or batches of them that are not empty. Each may be any
/// view with adjacent values along one side; for `out`, along its rows.
pub(super) fn matmul(a: &Tensor, b: &Tensor, out: &Tensor, write: Write) -> Result<()> {
    let device = out.device();
    Paths::of(device)?;
    let misfit =
        || Error::internal(format_args!("the product of {a:?} and {b:?} does not fit {out:?}"));
    let strided = |matrix: &Tensor| {
        let batched = if matrix.rank() == 2 { matrix.unsqueeze(0)? } else { matrix.clone() };
        let ((batch, rows, cols), strides) = (batched.dims3()?, batched.stride());
        let (is_transposed, line_stride) = match [strides[1], strides[2]] {
            [of_row, 1] if of_row >= cols => (false, of_row),
            [1, of_col] if of_col >= rows => (true, of_col),
            _ => return Err(misfit()),
        };
        let (address, line_stride) = (first_address(matrix, device)?, narrowed(line_stride)?);
        Ok((
            [batch, rows, cols],
            Strided { address, is_transposed, line_stride, batch_stride: strides[0] as i64 },
        ))
    };
    let (([batch, m, k], left), (right_dims, right)) = (strided(a)?, strided(b)?);
    let (n, (out_dims, result)) = (right_dims[2], strided(out)?);
    let has_types = matches!(a.dtype(), DType::F32 | DType::BF16)
        && b.dtype() == a.dtype()
        && out.dtype() == DType::F32;
    if !has_types
        || right_dims != [batch, k, n]
        || out_dims != [batch, m, n]
        || result.is_transposed
    {
        return Err(misfit());
    }
    let call = Call {
        sizes: [narrowed(batch)?, narrowed(m)?, narrowed(n)?, narrowed(k)?],
        matrices: [left, right, result],
        is_bf16: a.dtype() == DType::BF16,
        write,
    };
    // SAFETY: the sizes, strides and types are those of the three tensors.
    unsafe { driver::matmul(device, &call) }
}
