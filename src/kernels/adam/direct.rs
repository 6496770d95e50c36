//! The step of a converted layer at O2, tuned for its encodings.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Arrays, Coefficients, Limited, Update};
use crate::fp8::{Format, Scale};
use crate::kernels::blocks::{BlocksRef, Encoding, Place};
use crate::kernels::round::{self, Noise};
use crate::kernels::simd::{LANES, Vector};

/// Whether the gradient, the weight and those of the two moments that are kept have those encodings.
pub(crate) fn is_direct([gradient, weight]: [Encoding; 2], moments: [Option<Encoding>; 2]) -> bool {
    [gradient, weight] == [Encoding::ScaledE4m3, Encoding::F16]
        && matches!(
            moments,
            [None | Some(Encoding::ScaledE4m3), None | Some(Encoding::PositiveF16)]
        )
}

/// A block takes this path if its length is a multiple of this.
pub(crate) const DIRECT_MULTIPLE: usize = 4 * LANES;

impl Update<'_> {
    /// [`Self::apply_to_block`] for those encodings. The scales fold into the coefficients, and the
    /// work falls into three loops with short dependency chains: the square root and the division
    /// each overlap with rounding.
    #[inline(always)]
    pub(super) fn apply_directly<const N: usize, S: Vector<N>, const HAS_FIRST: bool>(
        &self,
        s: S,
        gradient: &BlocksRef,
        arrays: &mut Arrays,
        place: Place,
        [w, m, v]: [&mut [S::F]; 3],
        limited: &mut Limited,
    ) {
        let (n, unit) = (place.len / N, Format::E4M3.half_factor());
        let (w, m, v) = (&mut w[..n], &mut m[..n], &mut v[..n]);
        let (g_codes, g_scale) = gradient.block(place);
        let (m_codes, m_scale) = match &mut arrays.first {
            Some(first) if HAS_FIRST => first.block_mut(place),
            _ => (&mut [][..], &mut [0.0][..]),
        };
        let (v_bits, v_scale) =
            arrays.second.as_mut().expect("it is not factored").block_mut(place);
        let (w_bits, _) = arrays.weight.block_mut(place);
        for bytes in [g_codes, m_codes, v_bits, w_bits] {
            s.prefetch_after(bytes, 2 * bytes.len());
        }
        let g_codes: &[[u8; N]] = &cast_slice(g_codes)[..n];
        let m_codes: &mut [[u8; N]] = &mut cast_slice_mut(m_codes)[..if HAS_FIRST { n } else { 0 }];
        let v_bits: &mut [[u16; N]] = &mut cast_slice_mut(v_bits)[..n];
        let w_bits: &mut [[u16; N]] = &mut cast_slice_mut(w_bits)[..n];
        let c = Coefficients {
            gradient_scale: self.coefficients.gradient_scale * (g_scale * unit),
            beta1: self.coefficients.beta1 * (m_scale[0] * unit),
            beta2: self.coefficients.beta2 * v_scale[0],
            ..self.coefficients
        };
        let (mut m_largest, mut v_largest) = (s.splat_word(0), s.splat_word(0));
        let mut v_smallest = s.splat(f32::MAX);
        for i in 0..n {
            w[i] = s.widen_half(w_bits[i]);
            let g = c.gradient(s, round::decode_finite(s, Format::E4M3, g_codes[i]), w[i]);
            m[i] = match HAS_FIRST {
                true => c.first_moment(s, g, round::decode_finite(s, Format::E4M3, m_codes[i])),
                false => g,
            };
            v[i] = c.second_moment(s, g, s.widen_half(v_bits[i]));
            (m_largest, v_largest) =
                (s.max_word(m_largest, s.magnitude(m[i])), s.max_word(v_largest, s.bits(v[i])));
            v_smallest = s.min(v_smallest, v[i]);
        }
        let (m_largest, v_largest) = (s.largest(m_largest), s.largest(v_largest));
        let (first, second) = (
            Scale::fitting(m_largest, Format::E4M3.max),
            Scale::fitting_half(v_largest).or_zero(v_largest),
        );
        (m_scale[0], v_scale[0]) = (first.decode, second.decode);
        let floor = c.floor(Encoding::PositiveF16, second.decode);
        limited.count_floored(s, [m, v], v_smallest, floor, place.len);
        let mut noise = Noise::new(s, self.noise.child(place.block as u64));
        let mut w_noise = noise;
        // The codes of four vectors are packed together.
        let (m_fours, v_fours) = (m.as_chunks::<4>().0, v.as_chunks_mut::<4>().0);
        let (m_out, v_out) = (m_codes.as_chunks_mut::<4>().0, v_bits.as_chunks_mut::<4>().0);
        for (at, (v_bits, (&m, v))) in v_out.iter_mut().zip(m_fours.iter().zip(v_fours)).enumerate()
        {
            let mut codes = [s.splat_word(0); 4];
            for i in 0..4 {
                let noise = noise.draw();
                codes[i] = round::unsigned_code(
                    s,
                    Format::E4M3,
                    m[i] * s.splat(first.encode),
                    Some(noise),
                );
                v_bits[i] =
                    round::positive_half_stochastic(s, v[i] * s.splat(second.encode), noise);
                v[i] = c.spread(s, v[i]);
            }
            if HAS_FIRST {
                m_out[at] = s.to_signed_bytes(codes, m);
            }
        }
        for i in 0..n {
            w_bits[i] = round::half_stochastic(s, c.stepped(s, w[i], m[i] / v[i]), w_noise.draw());
        }
        limited.count_saturated(w_bits.as_flattened());
    }
}
