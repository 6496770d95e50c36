//! The three ways to multiply, behind one packed layout.
//!
//! An operand is packed as slabs of depth, and a slab as panels of 16 lanes. What a panel holds is
//! the engine's own affair.

use std::mem::MaybeUninit;

use super::matrix::Matrix;
use super::{Tile, library};
#[cfg(target_arch = "x86_64")]
use super::{avx512, fma, int16, mend};
use crate::kernels::simd::Isa;
#[cfg(target_arch = "x86_64")]
use crate::kernels::simd::{Avx2, Avx512};

pub(super) const PANEL: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Engine {
    /// f32, through the `gemm` crate.
    Library,
    /// f32, on our own micro-kernel.
    #[cfg(target_arch = "x86_64")]
    Fma(Avx2, Option<Avx512>),
    /// 16-bit integers. Takes FP8 operands only.
    #[cfg(target_arch = "x86_64")]
    Int16(Avx2, Option<Avx512>),
}

/// An f32 buffer that starts on a cache line, and only grows.
#[derive(Default)]
pub(crate) struct Buffer(Vec<f32>);

impl Buffer {
    const LINE: usize = 16;

    /// `len` values of unspecified content.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + Self::LINE {
            self.0 = vec![0.0; len + Self::LINE];
        }
        let start = self.start();
        &mut self.0[start..start + len]
    }

    /// Room for `len` values, which have yet to be written.
    pub fn take_unwritten(&mut self, len: usize) -> &mut [MaybeUninit<f32>] {
        self.0.clear();
        self.0.reserve(len + Self::LINE);
        let start = self.start();
        &mut self.0.spare_capacity_mut()[start..start + len]
    }

    fn start(&self) -> usize {
        self.0.as_ptr().align_offset(4 * Self::LINE) % Self::LINE
    }
}

impl Engine {
    /// The engine whose only error is that of summing in f32.
    pub fn exact(isa: Isa) -> Self {
        match isa {
            Isa::Portable => Self::Library,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(avx2, avx512) => Self::Fma(avx2, avx512),
        }
    }

    /// The fastest engine for two FP8 operands.
    pub fn for_fp8(isa: Isa) -> Self {
        match isa {
            Isa::Portable => Self::Library,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(avx2, avx512) => Self::Int16(avx2, avx512),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Library => "f32, portable",
            #[cfg(target_arch = "x86_64")]
            Self::Fma(_, None) => "f32, AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Fma(_, Some(_)) => "f32, AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Int16(_, None) => "int16, AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Int16(_, Some(_)) => "int16, AVX-512 VNNI",
        }
    }

    pub(super) fn isa(self) -> Isa {
        match self {
            Self::Library => Isa::Portable,
            #[cfg(target_arch = "x86_64")]
            Self::Fma(avx2, avx512) | Self::Int16(avx2, avx512) => Isa::Avx2(avx2, avx512),
        }
    }

    /// The depth of a slab: a panel of each operand should fit the first-level cache together.
    pub(super) fn slab(self) -> usize {
        match self {
            Self::Library => 512,
            #[cfg(target_arch = "x86_64")]
            Self::Fma(..) => 128,
            #[cfg(target_arch = "x86_64")]
            Self::Int16(..) => int16::SLAB,
        }
    }

    /// The words in a panel of `depth`, which is at most a slab's.
    pub(super) fn panel_len(self, depth: usize) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Int16(..) => int16::panel_len(depth),
            _ => PANEL * depth,
        }
    }

    pub(super) fn slab_len(self, lanes: usize, depth: usize) -> usize {
        lanes.div_ceil(PANEL) * self.panel_len(depth)
    }

    /// Packs one slab, with zeros in the lanes that fill up the last panel.
    pub(super) fn pack(self, slab: Matrix, panels: &mut [f32]) {
        match self {
            Self::Library => library::pack(slab, panels),
            #[cfg(target_arch = "x86_64")]
            Self::Fma(avx2, _) => fma::pack(avx2, slab, panels),
            #[cfg(target_arch = "x86_64")]
            Self::Int16(avx2, avx512) => int16::pack(avx2, avx512, slab, panels),
        }
    }

    /// Whether packing rounds the operands. A panel then starts with a step for each lane.
    pub(super) fn rounds(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self, Self::Int16(..));
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Corrects what that rounding has spoilt in the finished product of two operands.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(super) fn mend(self, operands: [(Matrix, &[[f32; PANEL]]); 2], tile: &mut Tile) {
        #[cfg(target_arch = "x86_64")]
        if let Self::Int16(avx2, _) = self {
            mend::mend(avx2, self.isa(), operands, tile);
        }
    }

    /// Writes the product of two packed slabs to `tile`, or adds it. The tile is row-major, with
    /// 16 rows for each panel of `a` and 16 columns for each panel of `b`.
    pub(super) fn multiply(self, a: &[f32], b: &[f32], depth: usize, tile: &mut [f32], add: bool) {
        let len = self.panel_len(depth);
        match self {
            Self::Library => library::multiply(a, b, depth, tile, add),
            #[cfg(target_arch = "x86_64")]
            Self::Fma(avx2, None) => each_panel_pair(a, b, (len, 1), tile, |a, b, tile, stride| {
                fma::multiply(avx2, a, b, tile, stride, add);
            }),
            #[cfg(target_arch = "x86_64")]
            Self::Int16(avx2, None) => {
                each_panel_pair(a, b, (len, 1), tile, |a, b, tile, stride| {
                    int16::multiply(avx2, a, b, tile, stride, add);
                })
            }
            #[cfg(target_arch = "x86_64")]
            Self::Fma(_, Some(s)) => {
                each_panel_pair(a, b, (len, avx512::PANELS), tile, |a, b, tile, stride| {
                    avx512::multiply::<false>(s, a, b, tile, stride, add);
                })
            }
            #[cfg(target_arch = "x86_64")]
            Self::Int16(_, Some(s)) => {
                each_panel_pair(a, b, (len, avx512::PANELS), tile, |a, b, tile, stride| {
                    avx512::multiply::<true>(s, a, b, tile, stride, add);
                })
            }
        }
    }
}

/// Gives `kernel` each panel of `a` with up to `group` of `b`. It reads the larger operand once, and
/// the smaller one repeatedly from cache.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
fn each_panel_pair(
    a: &[f32],
    b: &[f32],
    (len, group): (usize, usize),
    tile: &mut [f32],
    kernel: impl Fn(&[f32], &[f32], &mut [f32], usize),
) {
    let (rows, cols) = (a.len() / len, b.len().div_ceil(group * len));
    let stride = b.len() / len * PANEL;
    for pair in 0..rows * cols {
        let (i, j) = if a.len() >= b.len() {
            (pair / cols, pair % cols)
        } else {
            (pair % rows, pair / rows)
        };
        let corner = &mut tile[(i * stride + j * group) * PANEL..];
        let panels = &b[j * group * len..b.len().min((j + 1) * group * len)];
        kernel(&a[i * len..][..len], panels, corner, stride);
    }
}
