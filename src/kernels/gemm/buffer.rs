use std::mem::MaybeUninit;

/// An f32 buffer that starts on a cache line, and only grows.
#[derive(Default)]
pub(crate) struct Buffer(Vec<f32>);

impl Buffer {
    const LINE: usize = 16;

    /// `len` values of unspecified content.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + Self::LINE {
            self.0 = vec![0.0; len + Self::LINE];
        }
        let start = self.start();
        &mut self.0[start..start + len]
    }

    /// Room for `len` values, which have yet to be written.
    pub fn take_unwritten(&mut self, len: usize) -> &mut [MaybeUninit<f32>] {
        self.0.clear();
        self.0.reserve(len + Self::LINE);
        let start = self.start();
        &mut self.0.spare_capacity_mut()[start..start + len]
    }

    fn start(&self) -> usize {
        self.0.as_ptr().align_offset(4 * Self::LINE) % Self::LINE
    }
}
