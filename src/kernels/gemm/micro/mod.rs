//! The micro-kernels. A processor has one file here, and one line in [`kernels_of`].
//!
//! An operand is packed as slabs of depth, and a slab as panels of 16 rows. What a panel holds is
//! the micro-kernel's own affair, and `panels` has the layouts that several share.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use super::matrix::Matrix;
use super::mend::{Beside, Tolerance};
use super::tile::Tile;
use crate::kernels::parallel;
use crate::kernels::scratch::Buffer;
use crate::kernels::simd::Isa;

pub(super) const PANEL: usize = 16;

/// The first operand of a product, or the second.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    A,
    B,
}

/// What packing rounds the operands to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "it gains nothing there"))]
    Int16,
    Int8,
}

/// One way to multiply, on one instruction set.
pub(super) trait MicroKernel: Sync {
    fn name(&self) -> &'static str;

    /// The depth of a slab: a panel of each operand should fit the first-level cache together.
    fn slab(&self) -> usize;

    /// The words in a panel of `depth`, which is at most a slab's.
    fn panel_len(&self, depth: usize) -> usize {
        PANEL * depth
    }

    /// If there is any, a panel starts with a step for each row.
    fn rounding(&self) -> Option<Rounding> {
        None
    }

    /// Whether the order of a sum depends on the tile's shape.
    fn follows_shape(&self) -> bool {
        false
    }

    /// Packs one slab, with zeros in the rows that fill up the last panel.
    fn pack(&self, slab: Matrix, side: Side, panels: &mut [f32]);

    /// Writes the product of two packed slabs to `tile`, or adds it. The tile has 16 rows for each
    /// panel of `a`, and 16 columns for each panel of `b`.
    fn multiply(&self, a: &[f32], b: &[f32], depth: usize, tile: &mut Tile, add: bool);
}

/// What one instruction set offers.
struct Kernels {
    exact: &'static dyn MicroKernel,
    for_fp8: &'static dyn MicroKernel,
    int8: &'static dyn MicroKernel,
    /// Whether `int8` is faster than `exact`.
    int8_pays: bool,
}

fn kernels_of(isa: Isa) -> Kernels {
    match isa {
        Isa::Portable => portable::kernels(),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(s) => avx2::kernels(s),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(s) => avx512::kernels(s),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon(s) => neon::kernels(s),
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
    pub(super) beside: Beside,
    pub(super) tolerance: Tolerance,
}

impl Gemm {
    fn new(isa: Isa, kernel: &'static dyn MicroKernel) -> Self {
        Self { isa, kernel, beside: Beside::RowAndColumn, tolerance: Tolerance::FORWARD }
    }

    /// The one whose only error is that of summing in f32.
    pub fn exact(isa: Isa) -> Self {
        Self::new(isa, kernels_of(isa).exact)
    }

    /// The fastest for two FP8 operands.
    pub fn for_fp8(isa: Isa) -> Self {
        Self::new(isa, kernels_of(isa).for_fp8)
    }

    /// The fastest that keeps about four digits of operands of any format. A row's result depends on no other row.
    pub fn precise(isa: Isa) -> Self {
        Self::for_fp8(isa).by_row()
    }

    /// The one that rotates operands of any format, and rounds them to int8.
    pub fn int8(isa: Isa) -> Self {
        Self::new(isa, kernels_of(isa).int8)
    }

    /// Whether [`Self::int8`] is faster than [`Self::exact`].
    pub fn int8_pays(isa: Isa) -> bool {
        kernels_of(isa).int8_pays
    }

    /// For a product whose errors matter only beside the other outputs of their row.
    pub fn by_row(self) -> Self {
        Self { beside: Beside::Row, ..self }
    }

    /// For a head's logits, the likeliest of which are summed again in any case.
    pub fn for_logits(self) -> Self {
        Self { tolerance: Tolerance::LOGITS, ..self.by_row() }
    }

    /// For a product of backward, in which FP8 has a larger error too.
    pub fn for_gradient(self) -> Self {
        Self { tolerance: Tolerance::BACKWARD, ..self }
    }

    /// Whether its only error is that of summing in f32.
    pub fn is_exact(self) -> bool {
        self.kernel.rounding().is_none()
    }

    /// Whether it rounds to int8.
    pub fn is_int8(self) -> bool {
        self.kernel.rounding() == Some(Rounding::Int8)
    }

    /// The widest strip, from 16 to `widest` rows, that leaves each thread several of `rows`.
    pub(super) fn strip_width(self, rows: usize, widest: usize) -> usize {
        Self::common_strip_width([self].into_iter(), rows, widest)
    }

    /// The same for the terms of one sum. Where the result follows the strip's shape, that must not
    /// follow the thread count.
    pub(super) fn common_strip_width(
        mut gemms: impl Iterator<Item = Self> + Clone,
        rows: usize,
        widest: usize,
    ) -> usize {
        if gemms.clone().any(Self::is_int8) {
            if rows >= 96 * PANEL { 6 * PANEL } else { 3 * PANEL }
        } else if gemms.any(|gemm| gemm.kernel.follows_shape()) {
            8 * PANEL
        } else {
            (rows / (6 * parallel::threads()) / PANEL * PANEL).clamp(PANEL, widest)
        }
    }

    pub fn name(self) -> &'static str {
        self.kernel.name()
    }

    /// Packs one slab. Blocks are decoded first, so no more of a weight is ever in floats.
    pub(super) fn pack(self, slab: Matrix, side: Side, panels: &mut [f32]) {
        self.kernel.pack(slab.decoded(self.isa, &mut Buffer::default()), side, panels);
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
