//! Which thread takes which task.

use std::sync::Mutex;
use std::vec::IntoIter;

use crate::sync::lock;

/// Consecutive tasks, on cache lines of their own.
#[repr(align(128))]
struct Run<T>(Mutex<IntoIter<T>>);

/// Tasks in a run for each thread. Neighbouring tasks share cache lines, and one kernel's tasks read what the same
/// tasks of the last have written. So a thread keeps to its own run, and helps with the others only after that.
pub(super) struct Runs<T>(Vec<Run<T>>);

impl<T> Runs<T> {
    pub fn new(mut tasks: impl ExactSizeIterator<Item = T>, count: usize) -> Self {
        let mut run = |left: usize| {
            let len = tasks.len().div_ceil(left);
            Run(Mutex::new(Vec::from_iter(tasks.by_ref().take(len)).into_iter()))
        };
        Self((1..=count).rev().map(&mut run).collect())
    }

    /// The tasks that nobody has taken yet: those of `thread` from the first on, and the others' from the last.
    pub fn take_for(&self, thread: usize) -> impl Iterator<Item = T> {
        (0..self.0.len()).flat_map(move |offset| {
            let Run(tasks) = &self.0[(thread + offset) % self.0.len()];
            std::iter::from_fn(move || match offset {
                0 => lock(tasks).next(),
                _ => lock(tasks).next_back(),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Runs;

    #[test]
    fn a_thread_takes_its_own_run_and_then_the_ends_of_the_others() {
        let runs = Runs::new(0..8, 3);
        assert_eq!(Vec::from_iter(runs.take_for(1).take(4)), [3, 4, 5, 7]);
        assert_eq!(Vec::from_iter(runs.take_for(3)), [0, 1, 2, 6]);
        assert_eq!(runs.take_for(2).next(), None);
    }
}
