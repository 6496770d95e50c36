//! The driver of a build without the `cuda` feature, which refuses everything.

use candle_core::{DType, Device, Storage};

use super::argument::Word;
use super::gemm::Call;
use crate::backend::unsupported_device;
use crate::error::Result;

fn refuse<T>(device: &Device) -> Result<T> {
    Err(unsupported_device("a tensor", device))
}

pub(super) fn allocate(device: &Device, _: DType, _: usize) -> Result<Storage> {
    refuse(device)
}

pub(super) fn address(storage: &Storage) -> Result<u64> {
    refuse(&storage.device())
}

pub(super) fn architecture(device: &Device) -> Result<i32> {
    refuse(device)
}

pub(super) unsafe fn launch(device: &Device, _: &str, _: u32, _: &[Word]) -> Result<()> {
    refuse(device)
}

pub(super) unsafe fn copy(device: &Device, _: u64, _: u64, _: usize) -> Result<()> {
    refuse(device)
}

pub(super) unsafe fn multiply(device: &Device, _: &Call) -> Result<()> {
    refuse(device)
}
