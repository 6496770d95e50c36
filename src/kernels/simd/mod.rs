//! Vectors. Kernels are written once over [`Simd`] or [`Vector`], and [`vectorised!`] compiles them
//! for each instruction set. Every operation gives the same bits on all of them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intrinsics;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

use std::sync::OnceLock;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub(crate) use vector::{Simd, Symbol, Vector};

use crate::error::{Error, Result};

pub(crate) const LANES: usize = 8;

/// 1.5 * 2^23. Adding it leaves the nearest integer in the low mantissa bits.
pub(crate) const SHIFTER: f32 = 12_582_912.0;

const OVERRIDE: &str = "MSAMP_KERNELS";

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    /// Every path that this processor can run, the fastest last.
    pub fn available() -> Vec<Self> {
        let detected = [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The widest of the sets that this one includes whose vectors divide `count` values. None is
    /// narrower than [`LANES`].
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn dividing(self, count: usize) -> Self {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(s) if !count.is_multiple_of(s.lanes()) => Self::Avx2(s.avx2()),
            fitting => fitting,
        }
    }

    /// The path that `MSAMP_KERNELS` names, or else the fastest.
    pub fn selected() -> Result<Self> {
        static SELECTED: OnceLock<Result<Isa, String>> = OnceLock::new();
        let selected = SELECTED.get_or_init(|| {
            let wanted = std::env::var_os(OVERRIDE).unwrap_or_default();
            let mut paths = Self::available().into_iter();
            paths
                .rfind(|isa| wanted.is_empty() || wanted.eq_ignore_ascii_case(isa.name()))
                .ok_or_else(|| wanted.to_string_lossy().into_owned())
        });
        selected.clone().map_err(|wanted| {
            let names: Vec<_> = Self::available().into_iter().map(Self::name).collect();
            let hint = format!("unset or, on this processor, one of: {}", names.join(", "));
            Error::invalid(OVERRIDE, wanted, hint)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}

/// Evaluates `$body` with the instruction set of `$s`, in a function that is named after the caller.
macro_rules! enabled {
    ($s:expr, $body:expr) => {
        $crate::kernels::simd::Vector::enable(
            $s,
            {
                struct Kernel;
                impl $crate::kernels::simd::Symbol for Kernel {
                    #[cfg(target_arch = "x86_64")]
                    #[target_feature(enable = "avx2,fma,f16c")]
                    unsafe fn avx2<Output>(work: impl FnOnce() -> Output) -> Output {
                        work()
                    }

                    #[cfg(target_arch = "x86_64")]
                    #[target_feature(enable = "avx512f,avx512bw")]
                    unsafe fn avx512<Output>(work: impl FnOnce() -> Output) -> Output {
                        work()
                    }
                }
                Kernel
            },
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use enabled;

/// Evaluates `$body` with `$s` bound to vectors that `$isa` has.
///
/// - `vectorised!(isa, |s| ..)` gives a [`Simd`], whose eight lanes fix the order of sums.
/// - `vectorised!(isa, dividing count, |s| ..)` gives the widest [`Vector`] that divides `count`.
///
/// Functions and closures that the body calls with vectors must be `#[inline(always)]`, or they
/// compile without the instructions.
macro_rules! vectorised {
    ($isa:expr, |$s:ident| $body:expr) => {
        vectorised!(@among ["x86_64" Avx2, "aarch64" Neon] $isa, $crate::kernels::simd::LANES, $s, $body)
    };
    ($isa:expr, dividing $count:expr, |$s:ident| $body:expr) => {
        vectorised!(@among ["x86_64" Avx2, "x86_64" Avx512, "aarch64" Neon] $isa, $count, $s, $body)
    };
    (@among [$($arch:literal $set:ident),+] $isa:expr, $count:expr, $s:ident, $body:expr) => {
        match $isa.dividing($count) {
            $(
                #[cfg(target_arch = $arch)]
                $crate::kernels::simd::Isa::$set($s) => $crate::kernels::simd::enabled!($s, $body),
            )+
            _ => {
                let $s = $crate::kernels::simd::Portable;
                $body
            }
        }
    };
}
pub(crate) use vectorised;

/// Runs `$body` for each [`At`] that covers `0..$len`: whole vectors, then a partial one.
macro_rules! each_vector {
    ($len:expr, |$at:ident| $body:block) => {{
        use $crate::kernels::simd::LANES;
        let len: usize = $len;
        for index in 0..len / LANES {
            let $at = $crate::kernels::simd::At { start: index * LANES, len: LANES };
            $body
        }
        if len % LANES != 0 {
            let $at = $crate::kernels::simd::At { start: len - len % LANES, len: len % LANES };
            $body
        }
    }};
}
pub(crate) use each_vector;

/// Up to [`LANES`] consecutive elements of a slice.
#[derive(Clone, Copy)]
pub(crate) struct At {
    pub start: usize,
    pub len: usize,
}

impl At {
    #[inline(always)]
    pub fn read_or<T: Copy>(self, source: &[T], padding: T) -> [T; LANES] {
        let mut lanes = [padding; LANES];
        lanes[..self.len].copy_from_slice(&source[self.start..self.start + self.len]);
        lanes
    }

    #[inline(always)]
    pub fn read<T: Copy + Default>(self, source: &[T]) -> [T; LANES] {
        self.read_or(source, T::default())
    }

    #[inline(always)]
    pub fn write<T: Copy>(self, target: &mut [T], lanes: [T; LANES]) {
        target[self.start..self.start + self.len].copy_from_slice(&lanes[..self.len]);
    }
}
