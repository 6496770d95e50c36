//! Kernel arguments.

use candle_core::{Device, Storage, Tensor};

use super::driver;
use crate::backend::tensors::require_same_device;
use crate::error::{Error, Result};
use crate::fp8::Encoding;

/// An argument as the driver reads it, followed by its kind. The driver never looks at the kind; the
/// tests' stand-in checks it against the kernel's signature.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Word {
    pub bits: u64,
    kind: u64,
}

const POINTER: u64 = b'p' as u64;
const INTEGER: u64 = b'u' as u64;
const FLOAT: u64 = b'f' as u64;
const END: Word = Word { bits: 0, kind: b'.' as u64 };

pub(super) trait Argument {
    fn word(&self, device: &Device) -> Result<Word>;
}

/// The arguments, and a word that ends them.
pub(super) fn encode(device: &Device, arguments: &[&dyn Argument]) -> Result<Vec<Word>> {
    arguments.iter().map(|argument| argument.word(device)).chain([Ok(END)]).collect()
}

/// Where a contiguous tensor's values start. It stays valid while the tensor lives.
pub(super) fn address(tensor: &Tensor, device: &Device) -> Result<u64> {
    require_same_device("msamp", device, tensor.device())?;
    if !tensor.is_contiguous() {
        return Err(Error::Candle(candle_core::Error::RequiresContiguous { op: "msamp" }));
    }
    let (storage, layout) = tensor.storage_and_layout();
    let offset = layout.start_offset() * tensor.dtype().size_in_bytes();
    Ok(driver::address(&storage)? + offset as u64)
}

impl Argument for Tensor {
    fn word(&self, device: &Device) -> Result<Word> {
        Ok(Word { bits: address(self, device)?, kind: POINTER })
    }
}

impl Argument for Option<Tensor> {
    fn word(&self, device: &Device) -> Result<Word> {
        self.as_ref().map_or(Ok(Word { bits: 0, kind: POINTER }), |tensor| tensor.word(device))
    }
}

/// For an output that was just allocated on the device.
impl Argument for Storage {
    fn word(&self, _: &Device) -> Result<Word> {
        Ok(Word { bits: driver::address(self)?, kind: POINTER })
    }
}

impl Argument for f32 {
    fn word(&self, _: &Device) -> Result<Word> {
        Ok(Word { bits: self.to_bits().into(), kind: FLOAT })
    }
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Argument for $type {
            fn word(&self, _: &Device) -> Result<Word> {
                Ok(Word { bits: *self as u64, kind: INTEGER })
            }
        }
    )+};
}
integers!(usize, u64, i64, bool, Encoding);
