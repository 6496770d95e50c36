//! Spreads a layer's tasks over threads.
//!
//! Called from a rayon pool, they run on a [`Pool`] of its size. Elsewhere they run on the threads of
//! candle's elementwise ops, with which the layers alternate: those threads spin between ops, and
//! would take the cores from any others. `RAYON_NUM_THREADS` sizes both.
//!
//! candle's threads also spin while they wait for each other. Where other processes keep the cores busy,
//! one of them is often not running, and each wait then lasts a time slice. So after such waits the
//! tasks go for a while to fewer threads, which sleep, and at worst to the caller alone.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use candle_core::utils::barrier_pool;
use rayon::prelude::*;

use super::contention::Contention;
use super::pool::Pool;
use super::runs::Runs;
use crate::sync::lock;

/// Elements in a task of a simple elementwise kernel: enough to outweigh handing it out.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// Rows of `width` elements that make one task.
pub(crate) fn rows_per_task(width: usize) -> usize {
    (TASK_ELEMENTS / width.max(1)).max(1)
}

pub(crate) fn threads() -> usize {
    match rayon::current_thread_index() {
        Some(_) => rayon::current_num_threads(),
        None => barrier_pool().n_workers() + 1,
    }
}

/// Runs `work` on every task, with one `scratch()` per thread. `work` must not start parallel work
/// of its own, here or in candle, whose pool cannot nest, and must not lock a tensor.
pub(crate) fn for_each_with<T: Send, W>(
    tasks: impl ExactSizeIterator<Item = T>,
    scratch: impl Fn() -> W + Sync,
    work: impl Fn(&mut W, T) + Sync,
) {
    let workers = tasks.len().min(threads());
    if workers <= 1 {
        let mut own = None;
        return tasks.for_each(|task| work(own.get_or_insert_with(&scratch), task));
    }
    let runs = Runs::new(tasks, workers);
    let drain = |thread: usize| {
        let (mut own, mut longest) = (None, Duration::ZERO);
        for task in runs.take_for(thread) {
            let began = Instant::now();
            work(own.get_or_insert_with(&scratch), task);
            longest = longest.max(began.elapsed());
        }
        longest
    };
    if rayon::current_thread_index().is_some() {
        Pool::Layers.run(|| (0..workers).into_par_iter().for_each(|thread| _ = drain(thread)));
    } else {
        share(&drain);
    }
}

/// Runs `drain` on this thread and on others. It is given a thread's number, and returns the time of its longest task.
fn share(drain: &(dyn Fn(usize) -> Duration + Sync)) {
    static CONTENTION: Mutex<Contention> = Mutex::new(Contention::NONE);
    let halvings = lock(&CONTENTION).halvings(Instant::now());
    let others = threads().checked_shr(halvings).unwrap_or(0).saturating_sub(1);
    if others == 0 {
        drain(0);
        return;
    }
    let (caller, own) = (std::thread::current().id(), Mutex::new(None));
    let timed = |thread: usize| {
        let longest = drain(thread);
        if std::thread::current().id() == caller {
            *lock(&own) = Some((Instant::now(), longest));
        }
    };
    if halvings == 0 {
        barrier_pool().execute(timed);
    } else {
        Pool::Layers.beside(others, timed);
    }
    if let Some((ended, task)) = *lock(&own) {
        // The caller may well have to wait for another thread's last task.
        lock(&CONTENTION).note_wait(ended.elapsed().saturating_sub(task), Instant::now());
    }
}

pub(crate) fn for_each<T: Send>(tasks: impl ExactSizeIterator<Item = T>, work: impl Fn(T) + Sync) {
    for_each_with(tasks, || (), |(), task| work(task));
}

/// The results of `work`, in the order of the tasks.
pub(crate) fn map<T: Send, R: Default + Send>(
    tasks: impl ExactSizeIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let mut results: Vec<R> = (0..tasks.len()).map(|_| R::default()).collect();
    for_each(tasks.zip(&mut results), |(task, result)| *result = work(task));
    results
}

/// Where the tasks of one variable's update run.
#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// On the caller alone.
    One,
    /// On the rayon pool that the caller is in.
    CurrentPool,
    /// On those of the layers, which would spin against any others during backward. The caller is no
    /// rayon worker.
    Layers,
}

impl Threads {
    pub fn for_each<T: Send>(self, tasks: Vec<T>, work: impl Fn(T) + Send + Sync) {
        match self {
            Self::One => tasks.into_iter().for_each(work),
            Self::CurrentPool => tasks.into_par_iter().for_each(work),
            Self::Layers => for_each(tasks.into_iter(), work),
        }
    }
}
