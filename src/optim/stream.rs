//! Where a 16-bit variable's rounding noise starts.
//!
//! Noise follows the optimizer's step count. A new optimizer would draw the same again, and the same
//! weights would round the same way for ever. So each optimizer has a stream for the variable, which
//! depends on the variable's values and on the stream that last trained it.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use candle_core::{DType, Device, Tensor, TensorId};

use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::host;
use crate::param::lock;

/// A tensor offers no hook for its end, so its sixteen bytes here stay.
static LATEST: LazyLock<Mutex<HashMap<TensorId, u64>>> = LazyLock::new(Mutex::default);

/// Zero for a variable that is not rounded, and in a checkpoint that names none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stream {
    pub key: u64,
    is_recorded: bool,
}

impl Stream {
    pub fn with_key(key: u64) -> Self {
        Self { key, is_recorded: false }
    }

    /// The next stream of the variable `id`, which now has `values`.
    pub fn next(id: TensorId, values: &Tensor) -> Result<Self> {
        if !matches!(values.dtype(), DType::F16 | DType::BF16) || values.elem_count() == 0 {
            return Ok(Self::default());
        }
        let sample = host::sample(values)?.to_device(&Device::Cpu)?;
        let checksum = host::with_bytes(&sample, crc32fast::hash)?;
        let latest = lock(&LATEST).get(&id).copied().unwrap_or(0);
        Ok(Self::with_key(NoiseKey::new(latest).child(checksum.into()).bits()))
    }

    /// Notes that this stream has trained the variable `id`.
    pub fn record(&mut self, id: TensorId) {
        if !std::mem::replace(&mut self.is_recorded, true) && self.key != 0 {
            lock(&LATEST).insert(id, self.key);
        }
    }
}
