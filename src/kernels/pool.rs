//! Thread pools that run only this crate's work.
//!
//! A rayon worker that waits runs other tasks of its pool meanwhile. They would find its modes, its
//! dropout generator and its tensors' locks all in place. So nothing here waits on the caller's pool.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pool {
    /// For work that writes no variable.
    Layers,
    /// For the optimizers, one call at a time.
    Steps,
}

struct Workers {
    pool: ThreadPool,
    turn: Mutex<()>,
}

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

impl Pool {
    /// Runs `work` on as many threads as the caller's rayon pool has, while the caller does nothing.
    /// If the system has no threads to give, `work` runs in place.
    pub fn run<R: Send>(self, work: impl FnOnce() -> R + Send) -> R {
        if IS_OURS.get() {
            return work();
        }
        let Some(workers) = self.workers() else { return work() };
        let _turn = (self == Self::Steps)
            .then(|| workers.turn.lock().unwrap_or_else(PoisonError::into_inner));
        if rayon::current_thread_index().is_none() {
            return workers.pool.install(work);
        }
        on_plain_thread(|| workers.pool.install(work))
    }

    fn workers(self) -> Option<Arc<Workers>> {
        type BySize = HashMap<(Pool, usize), Arc<Workers>>;
        static STARTED: LazyLock<Mutex<BySize>> = LazyLock::new(Mutex::default);
        let threads = rayon::current_num_threads();
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(workers) = started.get(&(self, threads)) {
            return Some(workers.clone());
        }
        let builder = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(move |index| format!("msamp-{self:?}-{index}"))
            .start_handler(|_| IS_OURS.set(true));
        let workers = Arc::new(Workers { pool: builder.build().ok()?, turn: Mutex::new(()) });
        started.insert((self, threads), workers.clone());
        Some(workers)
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
