/// An 8-bit floating-point format with subnormals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Format {
    pub mantissa_bits: i32,
    pub exponent_bias: i32,
    pub signed: bool,
    /// The largest finite value. Larger ones saturate to it.
    pub max: f32,
    pub max_code: u8,
}

impl Format {
    /// OCP E4M3: no infinity, NaN at `7F` and `FF`.
    pub const E4M3: Self =
        Self { mantissa_bits: 3, exponent_bias: 7, signed: true, max: 448.0, max_code: 0x7E };

    /// OCP E5M2: the upper byte of an IEEE half.
    pub const E5M2: Self =
        Self { mantissa_bits: 2, exponent_bias: 15, signed: true, max: 57344.0, max_code: 0x7B };

    /// E4M3 with its sign bit spent on the mantissa. Every code is finite.
    pub const UE4M4: Self =
        Self { mantissa_bits: 4, exponent_bias: 7, signed: false, max: 496.0, max_code: 0xFF };

    pub const fn min_normal(self) -> f32 {
        power_of_two(1 - self.exponent_bias)
    }

    pub const fn min_subnormal(self) -> f32 {
        power_of_two(1 - self.exponent_bias - self.mantissa_bits)
    }

    /// The shift and mask that turn a sign-extended code into the bits of an IEEE half.
    pub const fn half_bits(self) -> (i32, u16) {
        let shift = 10 - self.mantissa_bits;
        let mask = if self.signed { 0x8000 | (0x7F << shift) } else { 0xFF << shift };
        (shift, mask)
    }

    /// A code's value divided by the half that [`Self::half_bits`] makes of it.
    pub const fn half_factor(self) -> f32 {
        power_of_two(15 - self.exponent_bias)
    }

    /// The value of a code, from the format's definition: the tests' reference.
    #[cfg(test)]
    pub fn value(self, code: u8) -> f32 {
        let magnitude = if self.signed { code & 0x7F } else { code };
        let sign = if magnitude == code { 1.0 } else { -1.0 };
        if magnitude > self.max_code {
            let infinite = self == Self::E5M2 && magnitude == 0x7C;
            return if infinite { sign * f32::INFINITY } else { f32::NAN };
        }
        let steps = 1 << self.mantissa_bits;
        let (exponent, mantissa) = (i32::from(magnitude) / steps, i32::from(magnitude) % steps);
        let significand = if exponent == 0 { mantissa } else { mantissa + steps };
        sign * significand as f32 * self.min_subnormal() * power_of_two(exponent.max(1) - 1)
    }
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}
