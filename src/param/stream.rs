//! Where a 16-bit variable's rounding noise starts.
//!
//! Noise follows the optimizer's step count. A new optimizer would draw the same again, and the same
//! weights would round the same way for ever. So each optimizer has a stream for the variable, which
//! depends on the values that its first step finds, and on the stream that last trained it.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use candle_core::{DType, Tensor, TensorId};
use serde::{Deserialize, Serialize};

use crate::backend::{device, tensors};
use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::sync::lock;

#[derive(Clone, Copy, Default)]
struct History {
    latest_key: u64,
    /// For a queued device, which a step must not wait for: taken whenever msamp sees or writes the
    /// values.
    noted_checksum: u32,
}

/// A tensor offers no hook for its end, so its few bytes here stay.
static HISTORIES: LazyLock<Mutex<HashMap<TensorId, History>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stream {
    /// To be drawn by the next step. In a checkpoint, it holds the key that last trained the variable.
    After(u64),
    Key(u64),
}

/// For a variable that is not rounded, and in a checkpoint that names none.
impl Default for Stream {
    fn default() -> Self {
        Self::Key(0)
    }
}

fn is_rounded(values: &Tensor) -> bool {
    matches!(values.dtype(), DType::F16 | DType::BF16) && values.elem_count() > 0
}

fn checksum(values: &Tensor) -> Result<u32> {
    tensors::with_bytes(&tensors::sample(values)?, crc32fast::hash)
}

/// Notes that the variable `id` now has `values`.
pub(super) fn note_values(id: TensorId, values: &Tensor) -> Result<()> {
    if is_rounded(values) && device::is_queued(values.device()) {
        let checksum = checksum(values)?;
        lock(&HISTORIES).entry(id).or_default().noted_checksum = checksum;
    }
    Ok(())
}

fn history(id: TensorId) -> History {
    lock(&HISTORIES).get(&id).copied().unwrap_or_default()
}

impl Stream {
    pub fn new(id: TensorId, values: &Tensor) -> Result<Self> {
        note_values(id, values)?;
        Ok(if is_rounded(values) { Self::After(0) } else { Self::default() })
    }

    /// The key, which the first call draws.
    pub fn key(&mut self, id: TensorId, values: &Tensor) -> Result<u64> {
        if let Self::Key(key) = *self {
            return Ok(key);
        }
        let History { latest_key, noted_checksum } = history(id);
        let checksum =
            if device::is_queued(values.device()) { noted_checksum } else { checksum(values)? };
        let key = NoiseKey::new(latest_key).child(checksum.into()).bits();
        self.restore(id, values, Self::Key(key));
        Ok(key)
    }

    /// What a checkpoint holds.
    pub fn saved(self, id: TensorId) -> Self {
        match self {
            Self::After(_) => Self::After(history(id).latest_key),
            drawn => drawn,
        }
    }

    /// Takes on a stream from a checkpoint or another rank, with its history.
    pub fn restore(&mut self, id: TensorId, values: &Tensor, other: Self) {
        // A rank may hold no rows of a weight, and yet write the checkpoint.
        if matches!(values.dtype(), DType::F16 | DType::BF16) {
            let (Self::After(key) | Self::Key(key)) = other;
            lock(&HISTORIES).entry(id).or_default().latest_key = key;
            *self = other;
        }
    }
}
