use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use candle_core::Tensor;
use mpi::Threading;
use mpi::point_to_point::send_receive_into;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::collective::{Collective, LEAVING, check_outgoing, departure};
use crate::backend::{HOST, tensors};
use crate::error::{Error, Result};
use crate::sync::lock;

/// MPI counts are 32-bit, so a longer message goes in pieces. All ranks must agree on their size.
const PIECE: usize = 1 << 24;

/// The processes that `mpirun` started, or this one alone. Tensors on a GPU pass through the host.
///
/// Dropping the last handle waits for the other ranks. If they are not ending too, their next
/// exchange fails with [`Error::RankFailed`]. A panic aborts the job.
#[derive(Debug)]
pub struct Mpi {
    rank: usize,
    world_size: usize,
    state: Mutex<State>,
}

struct State {
    main_thread: Option<MainThread>,
    /// The rank that ended while the others still worked.
    departed: Option<usize>,
}

/// MPI must be finalized by the thread that started it, and any thread may drop the last handle. So a
/// thread of its own does both.
struct MainThread {
    finalize: Sender<()>,
    handle: JoinHandle<()>,
}

impl MainThread {
    fn start() -> Result<Self> {
        let refuse = |reason: &str| Error::Communication { reason: reason.to_owned() };
        let ((report, started), (finalize, asked)) = (channel(), channel());
        let run = move || {
            let Some((universe, granted)) = mpi::initialize_with_threading(Threading::Serialized)
            else {
                return;
            };
            let _ = report.send(granted);
            if asked.recv().is_err() {
                std::mem::forget(universe);
            }
        };
        let handle = thread::Builder::new().name("msamp-mpi".to_owned()).spawn(run);
        let main = Self { finalize, handle: handle.map_err(|error| refuse(&error.to_string()))? };
        let granted =
            started.recv().map_err(|_| refuse("MPI was started before: share the first handle"))?;
        if granted < Threading::Serialized {
            main.finalize();
            return Err(refuse("this MPI library cannot be used from several threads"));
        }
        Ok(main)
    }

    /// Waits for every rank. Dropping instead leaves MPI as it is.
    fn finalize(self) {
        let _ = self.finalize.send(());
        let _ = self.handle.join();
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").field("departed", &self.departed).finish_non_exhaustive()
    }
}

impl Mpi {
    /// Starts MPI, which a process can do only once.
    pub fn start() -> Result<Arc<Self>> {
        let main_thread = Some(MainThread::start()?);
        let world = SimpleCommunicator::world();
        Ok(Arc::new(Self {
            rank: world.rank() as usize,
            world_size: world.size() as usize,
            state: Mutex::new(State { main_thread, departed: None }),
        }))
    }

    /// Ends every process of the job at once, with this exit code.
    pub fn abort(&self, code: i32) -> ! {
        SimpleCommunicator::world().abort(code)
    }

    fn exchange_lengths(&self, outgoing: &[u64]) -> Vec<u64> {
        let mut incoming = vec![0; self.world_size];
        SimpleCommunicator::world().all_to_all_into(outgoing, &mut incoming);
        incoming
    }
}

/// Sends to one rank while receiving from another, in `pieces` rounds on every rank.
fn pass(pieces: usize, (sent, to): (&[u8], usize), (received, from): (&mut [u8], usize)) {
    let world = SimpleCommunicator::world();
    let [to, from] = [to, from].map(|rank| world.process_at_rank(rank as i32));
    let (mut sent, mut received) = (sent.chunks(PIECE), received.chunks_mut(PIECE));
    for _ in 0..pieces {
        let (out, into) = (sent.next().unwrap_or_default(), received.next().unwrap_or_default());
        send_receive_into(out, &to, into, &from);
    }
}

impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn exchange(&self, outgoing: &[Tensor]) -> Result<Vec<Tensor>> {
        let (rank, size) = (self.rank, self.world_size);
        check_outgoing(outgoing, size)?;
        let on_host = outgoing.iter().map(|message| message.to_device(&HOST)?.contiguous());
        let mut messages = on_host.collect::<Result<Vec<_>, _>>()?;
        let mut state = lock(&self.state);
        let own: Vec<_> = messages.iter().map(|message| message.elem_count() as u64).collect();
        let lengths =
            if state.departed.is_none() { self.exchange_lengths(&own) } else { Vec::new() };
        state.departed = state.departed.or(lengths.iter().position(|&length| length == LEAVING));
        if let Some(rank) = state.departed {
            return Err(departure(rank));
        }
        let (own_longest, mut longest) = (own.into_iter().max().unwrap_or(0), 0u64);
        let maximum = mpi::collective::SystemOperation::max();
        SimpleCommunicator::world().all_reduce_into(&own_longest, &mut longest, maximum);
        let mut incoming: Vec<Vec<u8>> = vec![Vec::new(); size];
        for shift in 1..size {
            let (to, from) = ((rank + shift) % size, (rank + size - shift) % size);
            incoming[from] = vec![0; lengths[from] as usize];
            tensors::with_bytes(&messages[to], |sent| {
                pass((longest as usize).div_ceil(PIECE), (sent, to), (&mut incoming[from], from))
            })?;
        }
        for (from, bytes) in incoming.into_iter().enumerate().filter(|&(from, _)| from != rank) {
            messages[from] = Tensor::new(bytes, &HOST)?;
        }
        Ok(messages)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort(101);
        }
        let mut state = lock(&self.state);
        let all_leave = state.departed.is_none()
            && self
                .exchange_lengths(&vec![LEAVING; self.world_size])
                .iter()
                .all(|&length| length == LEAVING);
        // Otherwise, finalizing would wait for ranks that may never come. mpirun ends a job whose
        // process exits without it, and this one still gets to print its error.
        if let Some(main_thread) = state.main_thread.take().filter(|_| all_leave) {
            main_thread.finalize();
        }
    }
}
