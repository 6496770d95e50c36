//! Evening out the features of a layer's input, before it is rounded to int8.
//!
//! A few features of a real model are tens of times the others in every token, and would set each row's step. So
//! packing divides such a feature by the root of its excess, and multiplies that column of the weight by the
//! same, which leaves the product as it was.

use super::matrix::Matrix;
use super::sums::Term;
use crate::kernels::cast::with_loader;
use crate::kernels::simd::{Isa, Simd, Vector, each_vector, vectorised};

/// The rows that are looked at.
const SAMPLED: usize = 32;

/// A feature is left as it is, up to this many times the mean size.
const ORDINARY: f32 = 2.0;

/// Factors on each depth: those of the input, and their reciprocals for the weight.
pub(super) struct Balance(pub [Vec<f32>; 2]);

impl Balance {
    /// Whether `term` is an int8 product of forward that is large enough to repay one.
    pub fn suits(Term { gemm, a, b }: &Term) -> bool {
        let is_large = a.rows >= SAMPLED && b.rows >= SAMPLED;
        gemm.is_int8() && is_large && !a.transposed && !b.transposed
    }

    /// `None` if no feature of `input` stands out, or some are not finite.
    pub fn of(isa: Isa, input: Matrix) -> Option<Self> {
        let mut sizes = vec![0.0; input.depth];
        // Not the first token, which has outliers of its own.
        let rows = (0..SAMPLED).map(|index| (2 * index + 1) * input.rows / (2 * SAMPLED));
        vectorised!(isa, |s| for row in rows {
            let values = input.elements.exact(row * input.stride, input.depth);
            with_loader!(s, values, |load| each_vector!(input.depth, |at| {
                let size = s.load(&sizes, at) + s.with_bits(s.magnitude(load(at)));
                s.store(&mut sizes, at, size);
            }));
        });
        let limit = ORDINARY * sizes.iter().sum::<f32>() / input.depth as f32;
        if !limit.is_normal() || sizes.iter().all(|&size| size <= limit) {
            return None;
        }
        let of_weight: Vec<_> = sizes.iter().map(|size| (size / limit).max(1.0).sqrt()).collect();
        Some(Self([of_weight.iter().map(|factor| factor.recip()).collect(), of_weight]))
    }
}
