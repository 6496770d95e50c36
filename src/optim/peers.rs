//! The points at which an optimizer must act together with those of other ranks.

use std::path::Path;

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use super::{AnyAdam, StepReport};
use crate::context::Generator;
use crate::error::Result;
use crate::file::NewFile;

/// Implemented by `distributed`. Every rank must make the same calls in the same order. A call that
/// takes a `Result` fails on all ranks if that is an error on one.
pub(crate) trait Peers: Send + Sync {
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// A step with the mean of the ranks' gradients. `None` on any rank skips it on all.
    fn step(&self, engine: &mut AnyAdam, grads: Option<&GradStore>) -> Result<StepReport>;

    /// For each parameter, the squared norm of the sum of the ranks' gradients.
    fn measure(&self, engine: &AnyAdam, grads: &GradStore) -> Result<Vec<f64>>;

    fn gradient(
        &self,
        engine: &AnyAdam,
        position: usize,
        grads: &GradStore,
    ) -> Result<Option<Tensor>>;

    /// Each rank's dropout generator.
    fn generators(&self) -> Result<Vec<Generator>>;

    /// Has rank 0 write the file, with the rows of every shard.
    fn write(&self, file: Result<NewFile>, path: &Path) -> Result<()>;

    /// Fails unless every rank found a valid checkpoint with this checksum.
    fn agree_on_checkpoint(&self, checksum: Result<[u8; 4]>) -> Result<()>;

    /// Gathers the sharded weights that `loaded` has replaced.
    fn after_load(&self, engine: &AnyAdam, loaded: Result<()>) -> Result<()>;
}
