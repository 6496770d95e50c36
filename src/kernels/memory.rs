//! Output buffers. A page fault costs as much as some ten thousand multiplications, and clearing a
//! buffer on one thread leaves the others idle, so both are kept rare.

use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::{heap, parallel};

const LINE: usize = 64;

/// Whether the process's limits leave room to map `len` more bytes.
#[cfg(unix)]
pub(crate) fn can_map(len: usize) -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // Linux would otherwise weigh pages that are never touched against the machine's memory.
    #[cfg(target_os = "linux")]
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
    #[cfg(not(target_os = "linux"))]
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: this makes a mapping of its own, never touches it, and unmaps exactly that.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, len) == 0
    }
}

#[cfg(not(unix))]
pub(crate) fn can_map(_len: usize) -> bool {
    true
}

pub(crate) fn zeroed<T: Pod>(len: usize) -> Vec<T> {
    heap::prepare(len * size_of::<T>());
    let mut buffer = bytemuck::zeroed_vec(len);
    heap::advise_huge_pages(&mut buffer);
    buffer
}

/// An empty buffer with room for `len` elements.
pub(super) fn reserved<T>(len: usize) -> Vec<T> {
    heap::prepare(len * size_of::<T>());
    let mut buffer = Vec::with_capacity(len);
    heap::advise_huge_pages(buffer.spare_capacity_mut());
    buffer
}

fn cleared<T: Pod>(part: &mut [MaybeUninit<T>]) -> &mut [T] {
    part.fill(MaybeUninit::new(T::zeroed()));
    // SAFETY: every element has just been written.
    unsafe { part.assume_init_mut() }
}

/// `N` buffers of `len` elements, made in parallel. `work` is given the range of a part, and that
/// part of each buffer, zeroed and in its thread's cache.
pub(crate) fn generate<T: Pod + Send, const N: usize>(
    len: usize,
    part_len: usize,
    work: impl Fn(std::ops::Range<usize>, [&mut [T]; N]) + Sync,
) -> [Vec<T>; N] {
    let mut buffers: [Vec<T>; N] = std::array::from_fn(|_| reserved(len));
    let mut rest = buffers.each_mut().map(|buffer| &mut buffer.spare_capacity_mut()[..len]);
    let tasks = (0..len).step_by(part_len).map(|start| {
        let range = start..len.min(start + part_len);
        let parts = rest.each_mut().map(|rest| {
            let part;
            (part, *rest) = std::mem::take(rest).split_at_mut(range.len());
            part
        });
        (range, parts)
    });
    parallel::for_each(tasks, |(range, parts)| work(range, parts.map(cleared)));
    for buffer in &mut buffers {
        // SAFETY: the parts cover `0..len`, and each task cleared its own.
        unsafe { buffer.set_len(len) };
    }
    buffers
}

/// Hints that `value`, or the start of a large one, will be read soon.
#[inline]
pub(crate) fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    (0..size_of_val(value).min(256))
        .step_by(LINE)
        .for_each(|at| prefetch_line::<true>(start.wrapping_add(at)));
}

/// Hints that `len` bytes from `start` on will be used in a while. They need not exist. They go to the
/// second-level cache, which can wait for more lines at once than the first.
#[inline(always)]
pub(super) fn prefetch_ahead(start: *const u8, len: usize) {
    let (mut line, end) = (start.wrapping_sub(start.addr() % LINE), start.wrapping_add(len));
    while line < end {
        prefetch_line::<false>(line);
        line = line.wrapping_add(LINE);
    }
}

/// The same for bytes that will be written. Fetched for reading, a line that another core has read would have to
/// be asked for again.
#[inline(always)]
pub(super) fn prefetch_to_write(_start: *const u8, _len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (_start.addr() / LINE * LINE.._start.addr().wrapping_add(_len)).step_by(LINE) {
        // SAFETY: it changes no memory and never faults. A processor that lacks it does nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        };
    }
}

/// Hints at one cache line, for the first level if it is needed `SOON`.
#[inline(always)]
pub(super) fn prefetch_line<const SOON: bool>(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if SOON {
            _mm_prefetch::<_MM_HINT_T0>(_line.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(_line.cast())
        }
    }
}
