use std::sync::{Arc, Mutex};

use candle_core::{Device, Tensor};

use super::collective::{Collective, check_outgoing};
use crate::error::{Error, Result};
use crate::kernels::cuda::Communicator;
use crate::param::lock;

/// GPUs that exchange their tensors directly, one to a process. It has not run on real GPUs.
///
/// NCCL cannot tell that a rank has died, so start the processes with a launcher that ends them all
/// when one fails, such as `mpirun`.
pub struct Nccl {
    rank: usize,
    world_size: usize,
    device: Device,
    communicator: Mutex<Communicator>,
}

impl Nccl {
    /// Names a new group. One rank makes the id, and sends it to the others by any means, such as
    /// [`Collective::all_gather`] over MPI.
    pub fn new_id() -> Result<[u8; 128]> {
        Communicator::new_id()
    }

    /// Joins the group `id` with the GPU that holds this rank's model, and waits for the others.
    pub fn join(
        id: [u8; 128],
        rank: usize,
        world_size: usize,
        device: &Device,
    ) -> Result<Arc<Self>> {
        if rank >= world_size {
            return Err(Error::invalid("the rank", rank, format!("below {world_size}")));
        }
        let communicator = Mutex::new(Communicator::join(id, rank, world_size, device)?);
        Ok(Arc::new(Self { rank, world_size, device: device.clone(), communicator }))
    }
}

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn exchange(&self, outgoing: &[Tensor]) -> Result<Vec<Tensor>> {
        check_outgoing(outgoing, self.world_size)?;
        let communicator = lock(&self.communicator);
        let length =
            |message: &Tensor| Tensor::new(&message.elem_count().to_le_bytes(), &self.device);
        let own = outgoing.iter().map(length).collect::<Result<Vec<_>, _>>()?;
        let lengths = communicator.exchange(&own, &vec![size_of::<usize>(); self.world_size])?;
        let lengths = Tensor::cat(&lengths, 0)?.to_vec1::<u8>()?;
        let lengths: Vec<_> =
            lengths.as_chunks().0.iter().map(|&bytes| usize::from_le_bytes(bytes)).collect();
        let on_device =
            outgoing.iter().map(|message| message.to_device(&self.device)?.contiguous());
        communicator.exchange(&on_device.collect::<Result<Vec<_>, _>>()?, &lengths)
    }
}

impl std::fmt::Debug for Nccl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Nccl(rank {} of {} on {:?})", self.rank, self.world_size, self.device)
    }
}
