//! Thread pools that run only this crate's work.
//!
//! A rayon worker that waits runs other tasks of its pool meanwhile. They would find its modes, its
//! dropout generator and its tensors' locks all in place. So nothing here waits on the caller's pool.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pool {
    /// For work that writes no variable.
    Layers,
    /// For the optimizers. Each call has its threads to itself, so that none waits for another's locks.
    Steps,
}

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread belongs to a [`Pool`].
pub(crate) fn is_ours() -> bool {
    IS_OURS.get()
}

impl Pool {
    /// Runs `work` on as many threads as the caller's rayon pool has, while the caller does nothing.
    /// If the system has no threads to give, `work` runs in place.
    pub fn run<R: Send>(self, work: impl FnOnce() -> R + Send) -> R {
        if is_ours() {
            return work();
        }
        let Some(pool) = self.take() else { return work() };
        if rayon::current_thread_index().is_none() {
            return pool.install(work);
        }
        on_plain_thread(|| pool.install(work))
    }

    /// Runs `work` on the caller, which is no rayon worker, and on up to `others` more threads. It is given each one's number.
    pub fn beside(self, others: usize, work: impl Fn(usize) + Sync) {
        let (Some(pool), work) = (self.take(), &work) else { return work(0) };
        pool.in_place_scope(|scope| {
            (1..=others).for_each(|thread| scope.spawn(move |_| work(thread)));
            work(0);
        });
    }

    /// A pool is in use while a clone of it is out. Steps that run side by side already fill the
    /// cores, so those after the first get one thread each.
    fn take(self) -> Option<Arc<ThreadPool>> {
        type BySize = HashMap<(Pool, usize), Vec<Arc<ThreadPool>>>;
        static STARTED: LazyLock<Mutex<BySize>> = LazyLock::new(Mutex::default);
        let threads = rayon::current_num_threads();
        let mut started = lock(&STARTED);
        let pools = started.entry((self, threads)).or_default();
        let is_available =
            |pool: &&Arc<ThreadPool>| self == Self::Layers || Arc::strong_count(pool) == 1;
        if let Some(pool) = pools.iter().find(is_available) {
            return Some(pool.clone());
        }
        let builder = ThreadPoolBuilder::new()
            .num_threads(if pools.is_empty() { threads } else { 1 })
            .thread_name(move |index| format!("msamp-{self:?}-{index}"))
            .start_handler(|_| IS_OURS.set(true));
        pools.push(Arc::new(builder.build().ok()?));
        pools.last().cloned()
    }
}

/// Joining a thread is the one safe wait for borrowed work during which a rayon worker stays idle.
fn on_plain_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    let mut waiting = Some(work);
    let mut run = || waiting.take().map(|work| work());
    let joined = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, &mut run).map(|thread| thread.join())
    });
    let result = match joined {
        Ok(Ok(result)) => result,
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(_no_thread) => run(),
    };
    result.expect("the work runs exactly once")
}
