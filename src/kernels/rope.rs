//! Rotary position embedding.

use super::cast::Elements;
use super::floats::{Floats, Width, map_rows};
use super::simd::{Isa, Simd, Vector, each_vector, vectorised};

/// A table of cosines or sines: half a head's width for each position.
#[derive(Clone, Copy)]
pub(crate) struct Angles<'a> {
    pub values: &'a [f32],
    /// Zero when all batch entries share the table.
    pub batch_stride: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rope {
    pub heads: usize,
    pub tokens: usize,
    pub width: usize,
    /// `[batch, tokens, heads, width]` instead of `[batch, heads, tokens, width]`.
    pub tokens_first: bool,
    /// Pairs are neighbours instead of half a head apart.
    pub interleaved: bool,
}

impl Rope {
    /// Rotates each pair by `direction` (1 or -1) times its angle. The gradient is the rotation
    /// back.
    pub fn rotate(
        self,
        isa: Isa,
        x: Elements,
        [cos, sin]: [Angles; 2],
        direction: f32,
        output: Width,
    ) -> Floats {
        let half = self.width / 2;
        let [y] = map_rows(isa, [x], self.width, output, |start, [x], [y]| {
            let first = start / self.width;
            let own = x.chunks(self.width).zip(y.chunks_mut(self.width));
            vectorised!(isa, |s| for (row, (x, y)) in (first..).zip(own) {
                let batch = row / (self.heads * self.tokens);
                let token = if self.tokens_first { row / self.heads } else { row } % self.tokens;
                let cos = &cos.values[batch * cos.batch_stride + token * half..][..half];
                let sin = &sin.values[batch * sin.batch_stride + token * half..][..half];
                if self.interleaved {
                    let (x, y) = (&x.as_chunks().0[..half], &mut y.as_chunks_mut().0[..half]);
                    for pair in 0..half {
                        let ([a, b], cos, sin) = (x[pair], cos[pair], sin[pair] * direction);
                        y[pair] = [a * cos - b * sin, a * sin + b * cos];
                    }
                } else {
                    let (low, high) = y.split_at_mut(half);
                    each_vector!(half, |at| {
                        let (a, b) = (s.load(x, at), s.load(&x[half..], at));
                        let (cos, sin) = (s.load(cos, at), s.load(sin, at) * s.splat(direction));
                        s.store(low, at, a * cos - b * sin);
                        s.store(high, at, a * sin + b * cos);
                    });
                }
            });
        });
        y
    }
}
