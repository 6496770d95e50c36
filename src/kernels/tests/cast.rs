use half::{bf16, f16};

use super::{on_threads, quantized, wide};
use crate::fp8::{Format, NoiseKey, Scale, Scaling};
use crate::kernels::cast::{Elements, encode, largest};
use crate::kernels::fp8_matrix::Fp8Matrix;
use crate::kernels::round;
use crate::kernels::simd::{Isa, Vector, vectorised};

const FORMATS: [Format; 2] = [Format::E4M3, Format::E5M2];

/// The nearest code by search, with ties going to the even one.
fn nearest_code(format: Format, table: &[f32], x: f32) -> u8 {
    let size = x.abs().min(format.max);
    let above = table.partition_point(|&value| value < size);
    let below = above.saturating_sub(1);
    let (down, up) =
        (f64::from(size) - f64::from(table[below]), f64::from(table[above]) - f64::from(size));
    let code = if down < up || (down == up && below % 2 == 0) { below } else { above };
    code as u8 | if x.is_sign_negative() { 0x80 } else { 0 }
}

fn assert_rounds_to_nearest(values: &[f32], source: Elements) {
    for format in FORMATS {
        let table: Vec<_> = (0..=format.max_code).map(|code| format.value(code)).collect();
        for isa in Isa::available() {
            for (&x, code) in
                values.iter().zip(encode(isa, source, format, 1.0)).filter(|(x, _)| !x.is_nan())
            {
                assert_eq!(code, nearest_code(format, &table, x), "{x:e} to {format:?} on {isa:?}");
            }
        }
    }
}

fn decoded(isa: Isa, codes: Vec<u8>, format: Format) -> Vec<f32> {
    let (dims, scaling) = ([1, codes.len()], Scaling::Whole);
    Fp8Matrix { dims, format, scaling, scales: vec![1.0], codes }.dequantize(isa)
}

fn round_trip(isa: Isa, values: Elements, format: Format) -> Vec<f32> {
    quantized(isa, values, format).dequantize(isa)
}

#[test]
fn all_256_codes_decode_by_the_standard_and_encode_to_themselves() {
    let nans: [&[u8]; 2] = [&[0x7F, 0xFF], &[0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]];
    for ((format, nans), maximum) in FORMATS.into_iter().zip(nans).zip([448.0, 57344.0]) {
        for isa in Isa::available() {
            let values = decoded(isa, (0..=255).collect(), format);
            let again = encode(isa, Elements::F32(&values), format, 1.0);
            for (code, &value) in (0..=255).zip(&values) {
                assert_eq!(value.is_nan(), nans.contains(&code));
                assert!(value.is_nan() || value.to_bits() == format.value(code).to_bits());
                assert!(!value.is_finite() || again[usize::from(code)] == code);
            }
            assert_eq!(values.into_iter().filter(|x| x.is_finite()).fold(0.0, f32::max), maximum);
        }
    }
}

#[test]
fn ties_go_to_even_and_overflow_saturates() {
    let values = [17.0, 19.0, 500.0, 2f32.powi(-9), 2f32.powi(-10)];
    for isa in Isa::available() {
        let codes = encode(isa, Elements::F32(&values), Format::E4M3, 1.0);
        let rounded = decoded(isa, codes, Format::E4M3);
        assert_eq!(rounded, [16.0, 20.0, 448.0, 2f32.powi(-9), 0.0]);
    }
}

#[test]
fn every_16_bit_pattern_rounds_to_nearest() {
    let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    assert_rounds_to_nearest(
        &halves.iter().map(|x| x.to_f32()).collect::<Vec<_>>(),
        Elements::F16(&halves),
    );
    let brains: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
    assert_rounds_to_nearest(
        &brains.iter().map(|x| x.to_f32()).collect::<Vec<_>>(),
        Elements::BF16(&brains),
    );
}

#[test]
fn the_neighbours_of_every_tie_round_to_nearest() {
    let finite = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| x.is_finite());
    let values: Vec<_> = finite.flat_map(|x| [x.next_down(), x.next_up()]).collect();
    assert_rounds_to_nearest(&values, Elements::F32(&values));
}

#[test]
#[ignore = "takes several minutes"]
fn every_f32_rounds_to_nearest() {
    for high in 0..1u32 << 10 {
        let values: Vec<_> = (0..1 << 22).map(|low| f32::from_bits(high << 22 | low)).collect();
        assert_rounds_to_nearest(&values, Elements::F32(&values));
    }
}

#[test]
fn zeros_and_extreme_sizes_get_a_usable_scale() {
    for (format, isa) in FORMATS
        .into_iter()
        .flat_map(|format| Isa::available().into_iter().map(move |isa| (format, isa)))
    {
        for size in [0.0, 1e-44, 1e-38, 3e38] {
            let Scale { encode, decode } = Scale::fitting(size, format.max);
            assert!(encode.is_normal() && decode.is_normal());
            for x in round_trip(isa, Elements::F32(&[size; 9]), format) {
                assert!((x - size).abs() <= size * 0.125 + 1e-44, "{size:e} became {x:e}");
            }
        }
    }
}

#[test]
fn a_small_f16_tensor_survives_e5m2() {
    let values = [0.05, 0.0, 0.0, -0.25];
    for isa in Isa::available() {
        for (x, expected) in
            round_trip(isa, Elements::F16(&values.map(f16::from_f32)), Format::E5M2)
                .into_iter()
                .zip(values)
        {
            assert!((x - expected).abs() <= 0.125 * expected.abs());
        }
    }
}

#[test]
fn a_non_finite_value_anywhere_poisons_the_scale() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for position in [0, 16, 32] {
            let mut values = [1.0; 33];
            values[position] = bad;
            for isa in Isa::available() {
                assert!(!largest(isa, Elements::F32(&values)).is_finite());
                assert!(
                    round_trip(isa, Elements::F32(&values), Format::E4M3)
                        .iter()
                        .all(|x| x.is_nan())
                );
            }
        }
    }
}

#[test]
fn casts_keep_their_error_bound_and_agree_on_every_path_and_thread_count() {
    for (seed, len) in (0..).zip([0, 1, 7, 8, 9, 31, 32, 33, 1000, 150_001]) {
        let values = wide(seed, len);
        for format in FORMATS {
            let reference =
                on_threads(1, || quantized(Isa::Portable, Elements::F32(&values), format));
            let (relative, absolute) = (
                0.5001 / (1 << format.mantissa_bits) as f32,
                format.min_subnormal() * reference.scales[0],
            );
            for (x, cast) in values.iter().zip(reference.dequantize(Isa::Portable)) {
                assert!((x - cast).abs() <= (x.abs() * relative).max(absolute * 0.5001));
            }
            for isa in Isa::available() {
                let other = on_threads(3, || quantized(isa, Elements::F32(&values), format));
                assert!(other == reference);
            }
        }
    }
}

/// The roundings of `x` under evenly spaced noise.
fn roundings(isa: Isa, x: f32, which: usize) -> Vec<f64> {
    let one = |noise: u32| {
        vectorised!(isa, |s| {
            let (x, noise) = (s.splat(x), s.splat_word(noise));
            match which {
                0 => Format::E4M3.value(round::encode(s, Format::E4M3, x, Some(noise))[0]),
                1 => Format::UE4M4.value(round::encode(s, Format::UE4M4, x, Some(noise))[0]),
                2 => f16::from_bits(round::half_stochastic(s, x, noise)[0]).to_f32(),
                3 => f16::from_bits(round::positive_half_stochastic(s, x, noise)[0]).to_f32(),
                _ => bf16::from_bits(round::bf16(s, x, Some(noise))[0]).to_f32(),
            }
        })
    };
    (0..1024).map(|step| one(step << 22 | 1 << 21).into()).collect()
}

#[test]
fn stochastic_rounding_is_unbiased_between_two_neighbours() {
    let cases: [&[f32]; 5] = [
        &[1.03, -17.7, 440.0, 0.0005, -0.011],
        &[1.03, 490.0, 0.0013],
        &[1.00002, -0.99999, 2e-8, -3.3e-5],
        &[1.0001, 7e-5],
        &[1.001, -3e20],
    ];
    for isa in Isa::available() {
        for (which, values) in cases.into_iter().enumerate() {
            for &x in values {
                let mut all = roundings(isa, x, which);
                let mean = all.iter().sum::<f64>() / all.len() as f64;
                all.dedup();
                assert_eq!(all.len(), 2, "{x} in format {which}");
                assert!(
                    (mean - f64::from(x)).abs() < (all[0] - all[1]).abs() / 500.0,
                    "{x} in format {which}: {mean}"
                );
            }
            assert!(roundings(isa, 1.0, which).iter().all(|&x| x == 1.0));
        }
        assert!(roundings(isa, 1e9, 0).iter().all(|&x| x == 448.0));
        assert!(roundings(isa, -1e9, 2).iter().all(|&x| x == -65504.0));
    }
}

#[test]
fn noise_is_uniform_across_keys() {
    let mut counts = [0; 16];
    (0..16_000).for_each(|step| {
        counts[(NoiseKey::new(1).named("w").child(step).sequence().0 >> 28) as usize] += 1
    });
    assert!(counts.iter().all(|count| (880..1120).contains(count)), "{counts:?}");
}

#[test]
fn every_finite_half_is_cast_alike_on_every_path() {
    let halves: Vec<_> =
        (0..=u16::MAX).map(half::f16::from_bits).filter(|x| x.is_finite()).collect();
    let floats: Vec<_> = halves.iter().map(|x| x.to_f32()).collect();
    for scale in [1.0, 448.0 / 65504.0, 300.0] {
        let expected = encode(Isa::Portable, Elements::F32(&floats), Format::E4M3, scale);
        for isa in Isa::available() {
            assert!(
                encode(isa, Elements::F16(&halves), Format::E4M3, scale) == expected,
                "{isa:?}"
            );
        }
    }
}
