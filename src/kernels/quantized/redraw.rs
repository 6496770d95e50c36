//! Rounding a weight that has moved only a little from the codes that it once had.
//!
//! Each value's nearest code is then its old one, so rounding to nearest would undo the training. Rounding
//! stochastically keeps each change on average, and leaves a value that is on its code where it is.

use super::decode::Lines;
use super::encode::{Values, nearest, span_values, to_codes};
use super::span::{GROUP, eight};
use super::{Layout, QuantizedMatrix, spans_of};
use crate::fp8::NoiseKey;
use crate::kernels::cast::Elements;
use crate::kernels::parallel;
use crate::kernels::round::Noise;
use crate::kernels::simd::{Isa, Simd, Vector, vectorised};

/// The codes of one group, and how many steps each of its values in `x` is from that code's.
#[inline(always)]
fn offsets<S: Simd>(
    s: S,
    layout: Layout,
    (span, lines): (&[u32], &Lines),
    x: &Values,
    group: usize,
) -> [[S::F; 2]; 4] {
    let (codes, mut found) = (layout.codes(s, span, group), [[s.splat(0.0); 2]; 4]);
    for (index, (found, &x)) in found.iter_mut().zip(&x[group]).enumerate() {
        let (code, step) = (s.int_to_float(eight(s, codes, index)), lines.steps[index / 2][group]);
        let value = code * s.splat(step) + s.splat(lines.lowest[index / 2][group]);
        *found =
            [code, if step == 0.0 { s.splat(0.0) } else { (s.floats(x) - value) / s.splat(step) }];
    }
    found
}

impl QuantizedMatrix {
    /// How near `values` are to these codes: 1 if they are on them, and about 0 if they lie anywhere between.
    pub fn nearness(&self, isa: Isa, values: Elements) -> f64 {
        let (layout, [rows, cols]) = (self.layout, self.dims);
        let distances = parallel::map(0..rows, |row| {
            let mut total = 0.0;
            for ((start, len), span) in
                spans_of(cols).zip(self.row(row).chunks(layout.span_words()))
            {
                let x = span_values(isa, values.exact(row * cols + start, len));
                total += f64::from(vectorised!(isa, |s| {
                    let (lines, mut sum) = (Lines::new(s, layout.factors(s, span)), s.splat(0.0));
                    for group in 0..len / GROUP {
                        for [_, offset] in offsets(s, layout, (span, &lines), &x, group) {
                            sum = sum + s.min(s.with_bits(s.magnitude(offset)), s.splat(0.5));
                        }
                    }
                    s.sum(sum)
                }));
            }
            total
        });
        1.0 - 4.0 * distances.into_iter().sum::<f64>() / (rows * cols) as f64
    }

    /// Gives each of `values` one of the two codes around it, under these scales.
    pub fn redraw(&mut self, isa: Isa, values: Elements, key: NoiseKey) {
        let (layout, [rows, cols]) = (self.layout, self.dims);
        self.change_rows([0, rows], |row, words| {
            for ((start, len), span) in spans_of(cols).zip(words.chunks_mut(layout.span_words())) {
                let x = span_values(isa, values.exact(row * cols + start, len));
                vectorised!(isa, |s| {
                    let lines = Lines::new(s, layout.factors(s, span));
                    let mut noise = Noise::new(s, key.child((row * cols + start) as u64));
                    for group in 0..len / GROUP {
                        let (found, mut codes) =
                            (offsets(s, layout, (span, &lines), &x, group), [s.splat_word(0); 4]);
                        for (new, [code, offset]) in codes.iter_mut().zip(found) {
                            // Strictly between -0.5 and 0.5.
                            let shift = (s.int_to_float(noise.draw() >> 16) - s.splat(32767.5))
                                / s.splat(65536.0);
                            *new = to_codes(s, layout, code + nearest(s, offset + shift));
                        }
                        layout.store_codes(s, codes, span, group);
                    }
                });
            }
        });
    }
}
