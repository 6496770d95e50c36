/// A position in a tree of random streams.
///
/// Noise is a pure function of the path to it (seed, name, step, block), so it depends on neither
/// thread count nor iteration order, and a resumed run draws the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NoiseKey(u64);

impl NoiseKey {
    pub fn new(seed: u64) -> Self {
        Self(0).child(seed)
    }

    /// The `index`th output of SplitMix64 started at this key.
    #[inline(always)]
    pub fn child(self, index: u64) -> Self {
        let mut z = index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(self.0);
        z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        Self(z ^ (z >> 31))
    }

    /// What a CUDA kernel derives its blocks' keys from.
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.child(byte.into()))
    }

    /// `(start, stride)`: element `i` of a block draws the upper bits of `start + i * stride`,
    /// which are uniform and pairwise independent (multiply-add-shift hashing).
    #[inline(always)]
    pub fn sequence(self) -> (u32, u32) {
        (self.0 as u32, (self.0 >> 32) as u32)
    }

    /// Uniform in `(0, 1)`.
    pub fn uniform(self) -> f64 {
        ((self.0 >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// Standard normal, by the Box-Muller transform.
    pub fn normal(self) -> f64 {
        let radius = (-2.0 * self.uniform().ln()).sqrt();
        radius * (std::f64::consts::TAU * self.child(0).uniform()).cos()
    }
}
