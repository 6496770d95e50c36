//! `curve(gate) * up`, with both operands kept in eight bits for backward.

use super::activation::Curve;
use super::cast::Elements;
use super::floats::{Floats, Width, map_rows};
use super::fp8_matrix::Fp8Matrix;
use super::simd::{Isa, Simd, Vector, each_vector, vectorised};
use crate::fp8::{Format, Scaling};

/// What backward needs.
pub(crate) struct Gated {
    isa: Isa,
    curve: Curve,
    /// The gate and the up, with a scale for each token.
    operands: [Fp8Matrix; 2],
}

/// Evaluates `$body` with `$curve` bound. Naming SiLU lets its formula fold into the loop.
macro_rules! with_curve {
    ($curve:ident, $body:expr) => {
        if let Curve::Silu = $curve {
            let $curve = Curve::Silu;
            $body
        } else {
            $body
        }
    };
}

impl Gated {
    /// The result is that of the operands as they are, in their own width. No dimension is zero.
    pub fn forward(
        isa: Isa,
        curve: Curve,
        operands: [Elements; 2],
        dims: [usize; 2],
    ) -> (Floats, Self) {
        let width = if let Elements::F32(_) = operands[0] { Width::F32 } else { Width::Bf16 };
        let [y] = map_rows(isa, operands, 1, width, |_, [gate, up], [y]| {
            vectorised!(isa, |s| with_curve!(
                curve,
                each_vector!(y.len(), |at| {
                    s.store(y, at, curve.at(s, s.load(gate, at)).0 * s.load(up, at));
                })
            ));
        });
        let operands =
            operands.map(|values| Fp8Matrix::cast(isa, values, dims, Format::E4M3, Scaling::Rows));
        (y, Self { isa, curve, operands })
    }

    /// The gradients of the gate and the up, in BF16.
    pub fn backward(&self, dy: Elements) -> [Floats; 2] {
        let (Self { isa, curve, operands: [gates, ups] }, cols) = (self, self.operands[0].dims[1]);
        let (curve, operands) = (*curve, [gates.unscaled().elements, ups.unscaled().elements, dy]);
        map_rows(*isa, operands, cols, Width::Bf16, |start, [gate, up, dy], [d_gate, d_up]| {
            vectorised!(*isa, |s| for first in (0..dy.len()).step_by(cols) {
                let row = (start + first) / cols;
                let [gate_scale, up_scale] = [s.splat(gates.scales[row]), s.splat(ups.scales[row])];
                let (gate, up, dy) =
                    (&gate[first..][..cols], &up[first..][..cols], &dy[first..][..cols]);
                let (d_gate, d_up) = (&mut d_gate[first..][..cols], &mut d_up[first..][..cols]);
                with_curve!(
                    curve,
                    each_vector!(cols, |at| {
                        let ((open, slope), dy) =
                            (curve.at(s, s.load(gate, at) * gate_scale), s.load(dy, at));
                        s.store(d_gate, at, dy * slope * (s.load(up, at) * up_scale));
                        s.store(d_up, at, dy * open);
                    })
                );
            });
        })
    }
}
