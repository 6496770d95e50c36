//! Numbers that a device computes for the host. A step waits for all of them once.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Tensor};

use crate::error::Result;

/// A vector of numbers that may still be on its device. Clones are fetched together.
#[derive(Clone)]
pub(crate) struct Reading {
    queued: Option<Tensor>,
    values: Arc<OnceLock<Vec<f64>>>,
}

impl Reading {
    pub(super) fn known(values: Vec<f64>) -> Self {
        Self { queued: None, values: Arc::new(values.into()) }
    }

    pub(super) fn queued(vector: Tensor) -> Self {
        Self { queued: Some(vector), values: Arc::default() }
    }

    /// The numbers on their device, if they were queued.
    pub(super) fn on_device(&self) -> Option<&Tensor> {
        self.queued.as_ref()
    }

    /// `None` until a queued reading has been given to [`fetch`].
    pub fn values(&self) -> Option<&[f64]> {
        self.values.get().map(Vec::as_slice)
    }
}

/// Brings `readings` to the host, in one transfer from each device.
pub(crate) fn fetch<'a>(readings: impl IntoIterator<Item = &'a Reading>) -> Result<()> {
    let unknown = readings.into_iter().filter(|reading| reading.values().is_none());
    let mut waiting: Vec<_> =
        unknown.filter_map(|reading| Some((reading.queued.as_ref()?, &reading.values))).collect();
    while let Some(&(first, _)) = waiting.first() {
        let on_device =
            |(vector, _): &mut (&Tensor, _)| vector.device().same_device(first.device());
        let own: Vec<_> = waiting.extract_if(.., on_device).collect();
        let vectors = own.iter().map(|(vector, _)| vector.to_dtype(DType::F64));
        let joined = Tensor::cat(&vectors.collect::<Result<Vec<_>, _>>()?, 0)?;
        let mut fetched = joined.to_vec1::<f64>()?.into_iter();
        for (vector, values) in own {
            let part = fetched.by_ref().take(vector.elem_count()).collect();
            values.get_or_init(|| part);
        }
    }
    Ok(())
}
