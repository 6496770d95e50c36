//! Scratch memory, which kernels hand on to each other while anything holds a [`Reuse`].

use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

type Spares = Mutex<Vec<Vec<f32>>>;

static SPARES: Mutex<Weak<Spares>> = Mutex::new(Weak::new());

/// Values in a cache line.
const LINE: usize = 16;

/// Keeps dropped [`Buffer`]s for later ones, which then need neither clearing nor page faults. The
/// last one to go frees them.
#[derive(Clone)]
pub(crate) struct Reuse(#[expect(dead_code, reason = "it only keeps them alive")] Arc<Spares>);

impl Reuse {
    pub fn begin() -> Self {
        let mut known = lock(&SPARES);
        let spares = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&spares);
        Self(spares)
    }
}

/// An f32 buffer that starts on a cache line, and only grows.
#[derive(Default)]
pub(crate) struct Buffer(Vec<f32>);

impl Buffer {
    /// `len` values of unspecified content.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + LINE {
            // Four sizes to an octave, so that few spares serve all lengths.
            let size = (len + LINE).next_multiple_of((len + LINE).next_power_of_two() / 8);
            *self = Self(spare(size).unwrap_or_else(|| vec![0.0; size]));
        }
        let start = self.0.as_ptr().align_offset(4 * LINE) % LINE;
        &mut self.0[start..start + len]
    }
}

fn spare(size: usize) -> Option<Vec<f32>> {
    let spares = lock(&SPARES).upgrade()?;
    let mut spares = lock(&spares);
    let index = spares.iter().rposition(|spare| spare.len() == size)?;
    Some(spares.remove(index))
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !self.0.is_empty()
            && let Some(spares) = lock(&SPARES).upgrade()
        {
            lock(&spares).push(std::mem::take(&mut self.0));
        }
    }
}
