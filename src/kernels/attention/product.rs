//! A small product whose first operand is read where it lies, with no packing.

use crate::kernels::simd::{Isa, Vector, vectorised};

/// Both dimensions of a result are multiples of this.
pub(super) const PADDING: usize = 16;

const ROWS: usize = 4;

/// `out[i][j] = sum over k of a[i][k] b[k][j]`, in the order of `k` on every path.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    /// The values, and their strides along `i` and `k`.
    pub a: (&'a [f32], [usize; 2]),
    /// The values, and their stride along `k`.
    pub b: (&'a [f32], usize),
    /// The counts of `i`, `j` and `k`.
    pub dims: [usize; 3],
}

impl Product<'_> {
    /// Writes the product to `out`, which has the stride of `b`, or adds it.
    pub fn run(&self, isa: Isa, out: &mut [f32], add: bool) {
        let (Self { a: (a, a_strides), b: (b, stride), dims }, [rows, cols, depth]) =
            (*self, self.dims);
        assert!(!dims.contains(&0) && rows.is_multiple_of(ROWS) && cols.is_multiple_of(PADDING));
        assert!((rows - 1) * a_strides[0] + (depth - 1) * a_strides[1] < a.len());
        assert!((depth - 1) * stride + cols <= b.len());
        vectorised!(isa, dividing PADDING, |s| for i in (0..rows).step_by(ROWS) {
            let mut j = 0;
            while j < cols {
                // Sixteen lanes come with thirty-two registers.
                j += match ((cols - j) / s.lanes(), s.lanes()) {
                    (4.., 16) => self.block::<_, 4, _>(s, [i, j], out, add),
                    (2.., _) => self.block::<_, 2, _>(s, [i, j], out, add),
                    _ => self.block::<_, 1, _>(s, [i, j], out, add),
                };
            }
        });
    }

    /// Returns the number of columns that it took. `run` has checked the operands' lengths.
    #[inline(always)]
    fn block<const N: usize, const VECTORS: usize, S: Vector<N>>(
        &self,
        s: S,
        [i, j]: [usize; 2],
        out: &mut [f32],
        add: bool,
    ) -> usize {
        let Self { a: (a, [by_row, by_depth]), b: (b, stride), dims: [.., depth] } = *self;
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for k in 0..depth {
            // SAFETY: `k` and these columns are within `dims`, all of which `run` found in `b`.
            let line = unsafe { &*b.as_ptr().add(k * stride + j).cast::<[[f32; N]; VECTORS]>() };
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the same for this row and `a`.
                let x = s.splat(unsafe { *a.get_unchecked((i + row) * by_row + k * by_depth) });
                for (sum, &lanes) in sums.iter_mut().zip(line) {
                    *sum = s.mul_add(x, s.floats(lanes), *sum);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let out = out[(i + row) * stride + j..][..N * VECTORS].as_chunks_mut().0;
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = s.to_floats(if add { s.floats(*out) + sum } else { sum });
            }
        }
        N * VECTORS
    }
}
