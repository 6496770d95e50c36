//! Rounding floats to a format, with the scales that `llama-quantize` chooses.

use bytemuck::cast;
use half::f16;

use super::decode::Lines;
use super::search::{Columns, extreme, with_floor, without_floor};
use super::span::{GROUP, SPAN, Scales};
use super::{Layout, QuantizedMatrix, spans_of};
use crate::fp8::WeightFormat;
use crate::kernels::cast::Elements;
use crate::kernels::simd::{Isa, LANES, SHIFTER, Simd, vectorised};

/// How the scales of Q6_K are chosen. Each other format has one way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fit {
    /// For the least error, as in `llama-quantize`.
    Searched,
    /// From the largest values, which get the end of the range. Rounding the result again then changes nothing,
    /// as is so in Q8_0, Q5_0 and Q4_0.
    Repeatable,
}

/// The values of a span, by group and by eight.
pub(super) type Values = [[[f32; LANES]; GROUP / LANES]; LANES];

impl QuantizedMatrix {
    /// `format` is one that can be made. A value that is not finite leaves its block's scale so.
    pub fn encode(
        isa: Isa,
        values: Elements,
        dims: [usize; 2],
        format: WeightFormat,
        fit: Fit,
    ) -> Self {
        let mut matrix = Self::zeros(format, dims);
        let layout = matrix.layout;
        matrix.change_rows([0, dims[0]], |row, words| {
            for ((start, len), span) in spans_of(dims[1]).zip(words.chunks_mut(layout.span_words()))
            {
                let x = span_values(isa, values.exact(row * dims[1] + start, len));
                vectorised!(isa, |s| match layout.is_nested {
                    true => encode_nested(s, layout, &x, fit, span),
                    false => encode_flat(s, layout, &x, len / GROUP, span),
                });
            }
        });
        matrix
    }

    /// Whether every scale is, and so every value.
    pub fn is_finite(&self) -> bool {
        let spans =
            self.words.chunks(self.stride).flat_map(|row| row.chunks(self.layout.span_words()));
        spans.flat_map(|span| self.layout.scales(span).floats).flatten().all(f16::is_finite)
    }
}

/// With zeros after the last.
pub(super) fn span_values(isa: Isa, values: Elements) -> Values {
    let mut x = [0.0; SPAN];
    values.widen(isa, &mut x[..values.len()]);
    cast(x)
}

/// Each place of a group, as a vector of all eight groups.
#[inline(always)]
fn columns<S: Simd>(s: S, x: &Values) -> Columns<S, GROUP> {
    let mut columns = [s.splat(0.0); GROUP];
    for (index, columns) in columns.as_chunks_mut().0.iter_mut().enumerate() {
        let mut rows = [s.splat(0.0); LANES];
        for (row, group) in rows.iter_mut().zip(x) {
            *row = s.floats(group[index]);
        }
        *columns = s.transpose(rows);
    }
    columns
}

/// Zero in each lane whose values are all finite, and NaN in the others.
#[inline(always)]
fn taint<S: Simd>(s: S, columns: &[S::F]) -> S::F {
    let mut largest = s.splat_word(0);
    for &x in columns {
        largest = s.max_word(largest, s.magnitude(x));
    }
    s.with_bits(largest) * s.splat(0.0)
}

#[inline(always)]
pub(super) fn nearest<S: Simd>(s: S, x: S::F) -> S::F {
    (x + s.splat(SHIFTER)) - s.splat(SHIFTER)
}

#[inline(always)]
fn floor<S: Simd>(s: S, x: S::F) -> S::F {
    let nearest = nearest(s, x);
    s.if_less(x, nearest, nearest - s.splat(1.0), nearest)
}

/// NaN becomes `low`.
#[inline(always)]
pub(super) fn clamp<S: Simd>(s: S, x: S::F, [low, high]: [f32; 2]) -> S::F {
    s.min(s.max(x, s.splat(low)), s.splat(high))
}

/// The codes of whole numbers, within the range of `layout`.
#[inline(always)]
pub(super) fn to_codes<S: Simd>(s: S, layout: Layout, x: S::F) -> S::U {
    s.bits(clamp(s, x, [0.0, layout.largest_code()]) + s.splat(SHIFTER)) & s.splat_word(0xFF)
}

/// Each group's largest value gets the end of the range.
#[inline(always)]
fn encode_flat<S: Simd>(s: S, layout: Layout, x: &Values, groups: usize, span: &mut [u32]) {
    let (columns, offset, zero) = (columns(s, x), layout.offset as f32, s.splat(0.0));
    let (largest, is_symmetric) = (extreme(s, &columns), layout.low_bits == 8);
    let steps = match is_symmetric {
        true => s.with_bits(s.magnitude(largest)) / s.splat(offset - 1.0),
        false => largest / s.splat(-offset),
    };
    let stored = cast(s.to_half_nearest(steps - taint(s, &columns)));
    layout.store_scales(&Scales { floats: [stored; 2], ..Scales::default() }, span);
    let scales =
        s.to_floats(s.if_less(zero, s.with_bits(s.magnitude(steps)), s.splat(1.0) / steps, zero));
    for (group, x) in x.iter().enumerate().take(groups) {
        let mut codes = [s.splat_word(0); 4];
        for (code, &x) in codes.iter_mut().zip(x) {
            let scaled = s.floats(x) * s.splat(scales[group]);
            // A tie goes away from zero in Q8_0, and upwards in the others.
            let rounded = if is_symmetric {
                let size = floor(s, s.with_bits(s.magnitude(scaled)) + s.splat(0.5));
                s.if_less(scaled, zero, zero - size, size) + s.splat(offset)
            } else {
                floor(s, scaled + s.splat(offset + 0.5))
            };
            *code = to_codes(s, layout, rounded);
        }
        layout.store_codes(s, codes, span, group);
    }
}

/// The unit of a span's `scales`, and each as a multiple of it. The largest becomes `end`.
fn nested<const N: usize>(scales: [f32; N], end: f32) -> (f16, [u8; N]) {
    let largest =
        scales.into_iter().fold(0.0, |most: f32, x| if x.abs() > most.abs() { x } else { most });
    if largest.abs() < 1e-15 {
        return (f16::ZERO, [0; N]);
    }
    let (factor, most) = (end / largest, if end < 0.0 { -end - 1.0 } else { end });
    let multiple =
        |scale: f32| (factor * scale).round_ties_even().clamp(end.min(0.0), most) as i8 as u8;
    (f16::from_f32(largest / end), scales.map(multiple))
}

#[inline(always)]
fn encode_nested<S: Simd>(s: S, layout: Layout, x: &Values, fit: Fit, span: &mut [u32]) {
    let (columns, mut scales) = (columns(s, x), Scales::default());
    let halves: &[Columns<S, { GROUP / 2 }>] = columns.as_chunks().0;
    // The value of each half that is to get the lowest code, whatever its distance from that.
    let mut pinned = [[f32::INFINITY; LANES]; 2];
    if layout.is_fine {
        let (mut steps, offset) = ([[0.0; 2]; LANES], layout.offset as f32);
        for (half, columns) in halves.iter().enumerate() {
            let own = if fit == Fit::Searched {
                without_floor(s, columns, offset)
            } else {
                pinned[half] = s.to_floats(extreme(s, columns));
                s.floats(pinned[half]) / s.splat(-offset)
            };
            steps.iter_mut().zip(s.to_floats(own)).for_each(|(steps, step)| steps[half] = step);
        }
        let (unit, multiples) = nested::<{ 2 * LANES }>(cast(steps), -128.0);
        scales.floats[0][0] = unit;
        scales.bytes[0] =
            std::array::from_fn(|half| std::array::from_fn(|group| multiples[2 * group + half]));
    } else {
        for (kind, found) in with_floor(s, &columns, layout.largest_code()).into_iter().enumerate()
        {
            (scales.floats[kind][0], scales.bytes[kind][0]) = nested(s.to_floats(found), 63.0);
        }
    }
    if s.sum(taint(s, &columns)).is_nan() {
        scales.floats[0][0] = f16::NAN;
    }
    layout.store_scales(&scales, span);
    let lines = Lines::new(s, layout.factors(s, span));
    for (group, x) in x.iter().enumerate() {
        let mut codes = [s.splat_word(0); 4];
        for (index, (code, &x)) in codes.iter_mut().zip(x).enumerate() {
            let (x, half) = (s.floats(x), index / 2);
            let rounded = nearest(s, lines.position(s, layout, x, [group, half]));
            let distance = s.with_bits(s.magnitude(x - s.splat(pinned[half][group])));
            *code = to_codes(s, layout, s.if_less(s.splat(0.0), distance, rounded, s.splat(0.0)));
        }
        layout.store_codes(s, codes, span, group);
    }
}

impl Lines {
    /// The code that `x` would have in one half of a group, if codes were not whole. With a step of zero, it is 0.
    #[inline(always)]
    pub(super) fn position<S: Simd>(
        &self,
        s: S,
        layout: Layout,
        x: S::F,
        [group, half]: [usize; 2],
    ) -> S::F {
        let step = self.steps[half][group];
        match layout.offset {
            _ if step == 0.0 => s.splat(0.0),
            0 => (x - s.splat(self.lowest[half][group])) / s.splat(step),
            offset => x / s.splat(step) + s.splat(offset as f32),
        }
    }
}
