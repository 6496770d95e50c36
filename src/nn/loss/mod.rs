//! Loss functions.

mod cross_entropy;
mod elementwise;
mod head;

pub use cross_entropy::{cross_entropy, cross_entropy_ignoring, nll};
pub use elementwise::{binary_cross_entropy_with_logit, huber, mse};
pub use head::linear_cross_entropy;
