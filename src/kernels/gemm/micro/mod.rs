//! The micro-kernels. A processor has one file here, and one line in [`kernels_of`].
//!
//! An operand is packed as slabs of depth, and a slab as panels of 16 rows. What a panel holds is
//! the micro-kernel's own affair, and `panels` has the layouts that several share.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use super::matrix::Matrix;
use super::tile::Tile;
use crate::kernels::simd::Isa;

pub(super) const PANEL: usize = 16;

/// One way to multiply, on one instruction set.
pub(super) trait MicroKernel: Sync {
    fn name(&self) -> &'static str;

    /// The depth of a slab: a panel of each operand should fit the first-level cache together.
    fn slab(&self) -> usize;

    /// The words in a panel of `depth`, which is at most a slab's.
    fn panel_len(&self, depth: usize) -> usize {
        PANEL * depth
    }

    /// Whether packing rounds the operands. A panel then starts with a step for each row.
    fn rounds(&self) -> bool {
        false
    }

    /// Whether the order of a sum depends on the tile's shape.
    fn follows_shape(&self) -> bool {
        false
    }

    /// Packs one slab, with zeros in the rows that fill up the last panel.
    fn pack(&self, slab: Matrix, panels: &mut [f32]);

    /// Writes the product of two packed slabs to `tile`, or adds it. The tile has 16 rows for each
    /// panel of `a`, and 16 columns for each panel of `b`.
    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool);
}

/// What one instruction set offers.
struct Kernels {
    exact: &'static dyn MicroKernel,
    for_fp8: &'static dyn MicroKernel,
}

fn kernels_of(isa: Isa) -> Kernels {
    match isa {
        Isa::Portable => portable::kernels(),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(s) => avx2::kernels(s),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(s) => avx512::kernels(s),
    }
}

/// A micro-kernel holds only a proof of support, which has no size, so this allocates nothing.
fn forever<K: MicroKernel + 'static>(kernel: K) -> &'static dyn MicroKernel {
    const { assert!(size_of::<K>() == 0) };
    Box::leak(Box::new(kernel))
}

/// The micro-kernel that a product runs on.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub(super) isa: Isa,
    pub(super) kernel: &'static dyn MicroKernel,
}

impl Gemm {
    /// The one whose only error is that of summing in f32.
    pub fn exact(isa: Isa) -> Self {
        Self { isa, kernel: kernels_of(isa).exact }
    }

    /// The fastest for two FP8 operands.
    pub fn for_fp8(isa: Isa) -> Self {
        Self { isa, kernel: kernels_of(isa).for_fp8 }
    }

    pub fn name(self) -> &'static str {
        self.kernel.name()
    }

    /// The words in a packed slab.
    pub(super) fn slab_len(self, rows: usize, depth: usize) -> usize {
        rows.div_ceil(PANEL) * self.kernel.panel_len(depth)
    }

    pub(super) fn slabs(self, matrix: Matrix) -> impl Iterator<Item = Matrix> {
        let slab = self.kernel.slab();
        (0..matrix.depth).step_by(slab).map(move |k| matrix.depths(k..k + slab))
    }
}

impl std::fmt::Debug for Gemm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
