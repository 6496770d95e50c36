//! Matrix products of quantized, FP8, 16-bit or f32 operands.
//!
//! One operand is packed whole and shared. The other, the weight wherever there is one, is packed
//! a strip at a time by the task that uses it. Every sum runs over the same slabs in the same
//! order however the work is divided, so the thread count does not change the result.

mod balance;
mod few_rows;
mod matrix;
mod mend;
mod micro;
mod packed;
#[cfg(target_arch = "x86_64")]
mod paired_rows;
mod panels;
mod steps;
mod sums;
mod tall;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use few_rows::{FEW_COLUMNS, FEW_ROWS};
pub(crate) use matrix::Matrix;
pub(crate) use micro::Gemm;
pub(crate) use sums::{Sum, Term, multiply, multiply_sums};
pub(crate) use tall::{add_to_blocks, multiply_tall, multiply_to_fp8};

/// Adds as much of `term` as both slices have.
#[inline(always)]
pub(crate) fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, x)| *sum += x);
}
