//! What the system's allocator is asked, so that each step reuses the pages of the last.
//!
//! By default glibc gives a step's activations back to the system, and the next step faults them in again, a
//! small page at a time. All of this is advice: it changes no contents, and a refusal is harmless.

#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// From this size on, a buffer has a mapping to itself. glibc allows no higher limit.
pub(crate) const OWN_MAPPING: usize = 32 << 20;

/// Is called before a buffer of `len` bytes is allocated.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn prepare(len: usize) {
    use std::sync::atomic::{AtomicUsize, Ordering};

    /// A program whose buffers are all smaller keeps glibc's own settings.
    const LARGE: usize = 256 << 10;
    /// The heap grows by this much at a time, so that most of it is advised before it is touched.
    const GROWTH: libc::c_int = 32 << 20;
    /// The end of the heap, as far as it has been advised.
    static ADVISED: AtomicUsize = AtomicUsize::new(0);

    if len < LARGE {
        return;
    }
    // SAFETY: growing the heap by nothing only reads where it ends.
    let end = unsafe { libc::sbrk(0) }.cast::<u8>();
    let before = ADVISED.swap(end.addr(), Ordering::Relaxed);
    if before == 0 && !is_tuned_by_the_user() {
        // SAFETY: these only set limits, under the allocator's own lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING as libc::c_int);
            libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
            libc::mallopt(libc::M_TOP_PAD, GROWTH);
        }
    } else if before != 0 && end.addr() > before {
        advise(
            end.with_addr(before / HUGE_PAGE * HUGE_PAGE),
            end.addr() - before / HUGE_PAGE * HUGE_PAGE,
        );
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn is_tuned_by_the_user() -> bool {
    let variables = ["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_"];
    variables.into_iter().any(|name| std::env::var_os(name).is_some())
        || std::env::var("GLIBC_TUNABLES").is_ok_and(|all| all.contains("glibc.malloc."))
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn prepare(_len: usize) {}

/// Asks for huge pages behind a buffer so large that it has a mapping to itself.
#[cfg(target_os = "linux")]
pub(super) fn advise_huge_pages<T>(buffer: &mut [T]) {
    let (start, len) = (buffer.as_mut_ptr().cast::<u8>(), size_of_val(buffer));
    if len >= OWN_MAPPING {
        let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
        advise(start.wrapping_add(skipped), (len - skipped) / HUGE_PAGE * HUGE_PAGE);
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn advise_huge_pages<T>(_buffer: &mut [T]) {}

#[cfg(target_os = "linux")]
fn advise(start: *mut u8, len: usize) {
    // SAFETY: this advice changes no contents, and is refused where nothing is mapped.
    unsafe { libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE) };
}
