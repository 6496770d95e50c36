//! What must have the same bits on every processor, against checksums from x86.

use bytemuck::cast_slice;

use super::adam::{LAYOUTS, run_on};
use super::has_bounded_codes;
use crate::fp8::{Format, Grid, NoiseKey, Scaling};
use crate::kernels::attention::{Attention, Heads, Reach};
use crate::kernels::cast::Elements;
use crate::kernels::floats::Width;
use crate::kernels::fp8_matrix::Fp8Matrix;
use crate::kernels::gemm::{self, Gemm, Matrix};
use crate::kernels::simd::Isa;

/// Values from -1 to 1, made without the system's logarithm.
fn even(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|at| (2.0 * NoiseKey::new(seed).child(at).uniform() - 1.0) as f32).collect()
}

/// Such values over 2^24 in size.
fn uneven(seed: u64, len: usize) -> Vec<f32> {
    even(seed, len).iter().enumerate().map(|(at, x)| x / (1 << (at * at % 25)) as f32).collect()
}

#[track_caller]
fn assert_checksum(expected: u32, write: impl Fn(Isa, &mut crc32fast::Hasher)) {
    for isa in Isa::available() {
        let mut hasher = crc32fast::Hasher::new();
        write(isa, &mut hasher);
        assert_eq!(hasher.finalize(), expected, "{isa:?}");
    }
}

#[test]
fn casts() {
    let values = uneven(0, 37 * 101);
    assert_checksum(0x3D49C42C, |isa, hasher| {
        for format in [Format::E4M3, Format::E5M2] {
            for scaling in [Scaling::Whole, Scaling::Rows, Scaling::Columns] {
                let cast = Fp8Matrix::cast(isa, Elements::F32(&values), [37, 101], format, scaling);
                hasher.update(&cast.codes);
                hasher.update(cast_slice(&cast.dequantize(isa)));
            }
        }
    });
}

#[test]
fn optimizer_steps() {
    assert_checksum(0x78D9F72B, |isa, hasher| {
        for (layout, cols) in LAYOUTS.into_iter().flat_map(|own| [(own, 257), (own, 576)]) {
            for array in run_on(isa, Grid { rows: 5, cols }, layout, uneven) {
                hasher.update(array.as_ref().bytes);
                hasher.update(cast_slice(array.as_ref().scales));
            }
        }
    });
}

#[test]
fn int8_products() {
    let (a, b) = (even(1, 33 * 300), even(2, 70 * 300));
    let (a, b) = (Matrix::new(Elements::F32(&a), 33, 300), Matrix::new(Elements::F32(&b), 300, 70));
    for isa in Isa::available() {
        let product = gemm::multiply(Gemm::int8(isa), a, b.t(), None);
        let expected = if has_bounded_codes(isa) { 0x26B1DD85 } else { 0x634BD9D5 };
        assert_eq!(crc32fast::hash(cast_slice(&product)), expected, "{isa:?}");
    }
}

#[test]
fn attention() {
    let shape = Heads { batch: 1, heads: 1, tokens: 90, width: 20, tokens_first: true };
    let operands = [3, 4, 5].map(|seed| even(seed, 90 * 20));
    let [q, k, v] = operands.each_ref().map(|values| (Elements::F32(values), shape));
    let reach = Reach { offset: 0, causal: true, window: Some(70) };
    assert_checksum(0x842704F4, |isa, hasher| {
        let attention = Attention {
            isa,
            q,
            k,
            v,
            scale: 2.0,
            reach,
            lengths: None,
            bias: None,
            may_round: false,
        };
        for result in
            attention.backward(q.0, Width::Bf16).into_iter().chain([attention.forward(Width::F32)])
        {
            hasher.update(cast_slice(&result.into_f32()));
        }
    });
}
