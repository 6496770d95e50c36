/// The pair of factors between true values and stored ones.
///
/// Both are finite and non-zero for any finite maximum. A non-finite maximum makes both NaN, so
/// that everything decoded or multiplied from the codes is NaN too and the step is skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scale {
    pub encode: f32,
    pub decode: f32,
}

impl Scale {
    /// Maps `largest` onto `target`.
    #[inline(always)]
    pub fn fitting(largest: f32, target: f32) -> Self {
        Self::from_decode(largest, largest / target)
    }

    /// Maps `largest` into `[2^14, 2^15)` by a power of two, so that a value which did not change
    /// is stored again without rounding.
    #[inline(always)]
    pub fn fitting_half(largest: f32) -> Self {
        Self::fitting_binade(largest, 16384.0)
    }

    /// [`Self::fitting_half`] for `[low, 2 * low)`.
    #[inline(always)]
    pub fn fitting_binade(largest: f32, low: f32) -> Self {
        Self::from_decode(largest, f32::from_bits(largest.to_bits() & 0x7F80_0000) / low)
    }

    /// Makes a block of zeros decode to zeros, in an encoding that has no code for zero.
    #[inline(always)]
    pub fn or_zero(self, largest: f32) -> Self {
        if largest == 0.0 { Self { decode: 0.0, ..self } } else { self }
    }

    #[inline(always)]
    fn from_decode(largest: f32, decode: f32) -> Self {
        let decode = if !largest.is_finite() {
            f32::NAN
        } else if largest == 0.0 {
            1.0
        } else {
            decode.max(f32::MIN_POSITIVE)
        };
        Self { encode: 1.0 / decode, decode }
    }
}
