//! Spreads independent tasks over rayon's threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

/// Elements in a task of a simple elementwise kernel: enough to outweigh handing it out.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// Rows of `width` elements that make one task.
pub(crate) fn rows_per_task(width: usize) -> usize {
    (TASK_ELEMENTS / width.max(1)).max(1)
}

/// Runs `work` on every task, with one `scratch()` per thread.
///
/// The caller works too instead of sleeping: kernels are short, and waking a thread costs as much
/// as many tasks.
pub(crate) fn for_each_with<T, W>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    scratch: impl Fn() -> W + Sync,
    work: impl Fn(&mut W, T) + Sync,
) {
    const SPINS_BEFORE_SLEEP: usize = 2_000;
    let helpers = tasks.len().min(rayon::current_num_threads()).saturating_sub(1);
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || {
        let mut own = None;
        while let Some(task) = next() {
            work(own.get_or_insert_with(&scratch), task);
        }
    };
    if helpers == 0 {
        return drain();
    }
    let finished = AtomicUsize::new(0);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                drain();
                finished.fetch_add(1, Ordering::Relaxed);
            });
        }
        drain();
        for _ in 0..SPINS_BEFORE_SLEEP {
            if finished.load(Ordering::Relaxed) == helpers {
                break;
            }
            std::thread::yield_now();
        }
    });
}

pub(crate) fn for_each<T>(tasks: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    for_each_with(tasks, || (), |(), task| work(task));
}

/// The results of `work`, in the order of the tasks.
pub(crate) fn map<T, R: Default + Send>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let mut results: Vec<R> = (0..tasks.len()).map(|_| R::default()).collect();
    for_each(tasks.zip(&mut results), |(task, result)| *result = work(task));
    results
}
