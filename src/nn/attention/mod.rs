//! Attention that can be trained.

mod cached;
pub(super) mod compatible;
mod scaled_dot_product;

pub use candle_nn::attention::AttnMask;
pub use compatible::{flash_attn, flash_attn_varlen_cpu, flash_attn_varlen_unfused};
pub use scaled_dot_product::ScaledDotProduct;
pub(crate) use scaled_dot_product::require_total;

/// candle's CPU attention kernels, which here have a gradient.
pub mod cpu_flash {
    pub use super::compatible::flash_attn;

    /// Attention with a causal mask.
    pub mod causal {
        pub use candle_nn::attention::cpu_flash::causal::*;

        pub use crate::nn::attention::compatible::run_causal_attn_cpu;
    }

    /// Attention with an explicit mask, or none.
    pub mod standard {
        pub use crate::nn::attention::compatible::run_flash_attn_cpu;
    }

    /// Attention over packed sequences.
    pub mod varlen {
        pub use crate::nn::attention::compatible::flash_attn_varlen_cpu;
    }
}

/// Attention over packed sequences.
pub mod varlen {
    pub use super::compatible::flash_attn_varlen_unfused;
}
