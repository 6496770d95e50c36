use std::sync::Arc;

use candle_core::Tensor;

use crate::param::{Role, Slot};

/// A variable that is saved and exported with its model but never trained, as a buffer is in PyTorch.
/// No optimizer expects a gradient for it.
#[derive(Clone, Debug)]
pub struct Buffer {
    values: Tensor,
    _slot: Arc<Slot>,
}

impl Buffer {
    /// `tensor` is what a `VarBuilder` gave, or a constant.
    pub fn new(tensor: Tensor) -> Self {
        Self { values: tensor.detach(), _slot: Slot::join(&tensor, Role::Statistic) }
    }

    /// The current values, outside the graph.
    pub fn tensor(&self) -> &Tensor {
        &self.values
    }
}
