//! The processes of the job. Built without `mpi`, there is one.

use std::sync::Arc;

use anyhow::Result;
use candle_core::Device;
use msamp::distributed::Collective;

#[derive(Clone, Default)]
pub struct Ranks {
    /// `None` for a single process.
    pub group: Option<Arc<dyn Collective>>,
}

impl Ranks {
    pub fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |group| group.rank())
    }

    pub fn count(&self) -> usize {
        self.group.as_ref().map_or(1, |group| group.world_size())
    }

    /// Whether this is the rank that prints and writes.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// Every rank's `value`.
    pub fn gather(&self, value: f64) -> Result<Vec<f64>> {
        let Some(group) = &self.group else { return Ok(vec![value]) };
        let all = group.all_gather(&value.to_le_bytes())?;
        all.iter().map(|bytes| Ok(f64::from_le_bytes(bytes[..].try_into()?))).collect()
    }

    pub fn sum(&self, value: f64) -> Result<f64> {
        Ok(self.gather(value)?.into_iter().sum())
    }

    /// Rank 0's `value`.
    pub fn of_leader(&self, value: f64) -> Result<f64> {
        self.sum(if self.leads() { value } else { 0.0 })
    }

    pub fn all_have(&self, value: &str) -> Result<bool> {
        let Some(group) = &self.group else { return Ok(true) };
        Ok(group.all_gather(value.as_bytes())?.iter().all(|other| other == value.as_bytes()))
    }

    /// Runs `work` on rank 0 and then on the rest, so that a download or an error happens once.
    pub fn leader_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.leads() {
            return self.sum(0.0).and_then(|_| work());
        }
        let done = work()?;
        self.sum(0.0).map(|_| done)
    }

    /// The transport for the gradients of a model on `device`.
    pub fn transport(&self, device: &Device) -> Result<Option<Arc<dyn Collective>>> {
        match (&self.group, device) {
            #[cfg(feature = "nccl")]
            (Some(group), Device::Cuda(_)) => {
                use msamp::distributed::Nccl;
                let id = self.leads().then(Nccl::new_id).transpose()?.unwrap_or([0; 128]);
                let id = group.all_gather(&id)?[0][..].try_into()?;
                Ok(Some(Nccl::join(id, self.rank(), self.count(), device)?))
            }
            (group, _) => Ok(group.clone()),
        }
    }
}
