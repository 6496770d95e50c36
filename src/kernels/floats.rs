//! Results in f32 or BF16, of kernels that compute in f32.

use std::array::from_fn;
use std::mem::MaybeUninit;

use bytemuck::cast_vec;
use half::bf16;

use super::cast::Elements;
use super::parallel::{self, rows_per_task};
use super::scratch::Buffer;
use super::simd::{Isa, Simd, each_vector, vectorised};
use super::{memory, round};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Width {
    F32,
    Bf16,
}

pub(crate) enum Floats {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

impl Floats {
    pub fn into_f32(self) -> Vec<f32> {
        match self {
            Self::F32(values) => values,
            Self::Bf16(values) => values.into_iter().map(bf16::to_f32).collect(),
        }
    }
}

/// [`Floats`] that tasks are writing, in interleaved parts.
pub(super) struct Unwritten {
    /// Empty, with room for `len` values from `start` on.
    buffer: Floats,
    start: *mut u8,
    len: usize,
}

// SAFETY: the only shared access is through the unsafe methods, whose callers keep the threads apart.
unsafe impl Sync for Unwritten {}

impl Unwritten {
    pub fn new(len: usize, width: Width) -> Self {
        let mut buffer = match width {
            Width::F32 => Floats::F32(memory::reserved(len)),
            Width::Bf16 => Floats::Bf16(cast_vec(memory::reserved::<u16>(len))),
        };
        let start = match &mut buffer {
            Floats::F32(values) => values.as_mut_ptr().cast(),
            Floats::Bf16(values) => values.as_mut_ptr().cast(),
        };
        Self { buffer, start, len }
    }

    /// # Safety
    /// `T` has the size of a value, and no other live part overlaps this one.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees that the part is exclusive")]
    unsafe fn part<T>(&self, start: usize, len: usize) -> &mut [MaybeUninit<T>] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the buffer's capacity, and the caller keeps it exclusive.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.cast::<MaybeUninit<T>>().add(start), len)
        }
    }

    /// Stores `values` from `start` on, rounded to nearest.
    ///
    /// # Safety
    /// No other thread may use those places meanwhile.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, start: usize, values: &[f32]) {
        if let Floats::F32(_) = self.buffer {
            // SAFETY: the values are f32, and the caller keeps the places exclusive.
            let out = unsafe { self.part::<f32>(start, values.len()) };
            each_vector!(values.len(), |at| {
                at.write(out, at.read(values).map(MaybeUninit::new));
            });
        } else {
            // SAFETY: the values have 16 bits, and the caller keeps the places exclusive.
            let out = unsafe { self.part::<u16>(start, values.len()) };
            each_vector!(values.len(), |at| {
                at.write(out, round::bf16(s, s.load(values, at), None).map(MaybeUninit::new));
            });
        }
    }

    /// Hints that `len` values from `start` on will be written in a while. They need not exist.
    #[inline(always)]
    pub fn prefetch(&self, start: usize, len: usize) {
        let size = if let Floats::F32(_) = self.buffer { 4 } else { 2 };
        memory::prefetch_to_write(self.start.wrapping_add(start * size), len * size);
    }

    /// Adds `values` to the f32 values from `start` on.
    ///
    /// # Safety
    /// Those have been written, and no other thread may use them meanwhile.
    #[inline(always)]
    pub unsafe fn add(&self, start: usize, values: &[f32]) {
        assert!(matches!(self.buffer, Floats::F32(_)));
        // SAFETY: the values are f32, and the caller has written them and keeps them exclusive.
        super::gemm::add(unsafe { self.part(start, values.len()).assume_init_mut() }, values);
    }

    /// # Safety
    /// Every value has been written.
    pub unsafe fn finish(mut self) -> Floats {
        // SAFETY: the capacity is at least `len`, and the caller has written that many.
        unsafe {
            match &mut self.buffer {
                Floats::F32(values) => values.set_len(self.len),
                Floats::Bf16(values) => values.set_len(self.len),
            }
        }
        self.buffer
    }
}

/// Runs `work` on rows of `row` values, a few at a time so that they stay in the first-level cache.
/// It gets the index of their first value and that part of each input, and fills that of each output.
pub(super) fn map_rows<const I: usize, const O: usize>(
    isa: Isa,
    inputs: [Elements; I],
    row: usize,
    width: Width,
    work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) + Sync,
) -> [Floats; O] {
    const PIECE: usize = 1024;
    let (len, piece, task) =
        (inputs[0].len(), (PIECE / row).max(1) * row, rows_per_task(row) * row);
    let outputs: [Unwritten; O] = from_fn(|_| Unwritten::new(len, width));
    parallel::for_each_with((0..len).step_by(task), Buffer::default, |buffer, first| {
        let (space, end) = (buffer.take((I + O) * piece), len.min(first + task));
        for start in (first..end).step_by(piece) {
            let count = piece.min(end - start);
            let mut parts = space.chunks_mut(piece).map(|part| &mut part[..count]);
            let mut next = || parts.next().expect("there is a part for each input and output");
            let widened = inputs.map(|input| input.exact(start, count).as_f32(isa, next()));
            let mut results: [&mut [f32]; O] = from_fn(|_| next());
            work(start, widened, results.each_mut().map(|result| &mut **result));
            vectorised!(isa, |s| for (output, result) in outputs.iter().zip(&results) {
                // SAFETY: each task writes only its own range.
                unsafe { output.write(s, start, result) };
            });
        }
    });
    // SAFETY: the tasks' pieces cover `0..len`.
    outputs.map(|output| unsafe { output.finish() })
}
