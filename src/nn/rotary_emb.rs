//! Rotary position embeddings, fused, with a backward.
//!
//! `cos` and `sin` are `[positions, width / 2]` or `[batch, positions, width / 2]`, with at least
//! as many positions as there are tokens.

use candle_core::{D, Result, Tensor};

use super::precision::in_f32;
use super::{require_float, working_dtype};
use crate::autograd::graph;
use crate::backend::Rope;
use crate::error::Error;
use crate::nn::{attach_fused, ops_for};

/// Rotates `[batch, heads, tokens, width]`, pairing the two halves of each head.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, heads, tokens, width) = xs.dims4()?;
    rotate(Rope { heads, tokens, width, tokens_first: false, interleaved: false }, xs, cos, sin)
}

/// Rotates `[batch, heads, tokens, width]`, pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, heads, tokens, width) = xs.dims4()?;
    rotate(Rope { heads, tokens, width, tokens_first: false, interleaved: true }, xs, cos, sin)
}

/// Rotates `[batch, tokens, heads, width]`, pairing the two halves of each head.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, tokens, heads, width) = xs.dims4()?;
    rotate(Rope { heads, tokens, width, tokens_first: true, interleaved: false }, xs, cos, sin)
}

/// [`rope`], composed from candle's ops.
pub fn rope_slow(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    in_f32([x, cos, sin], |[x, cos, sin]| candle_nn::rotary_emb::rope_slow(x, cos, sin))
}

/// [`rope_i`], composed from candle's ops.
pub fn rope_i_slow(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    in_f32([x, cos, sin], |[x, cos, sin]| candle_nn::rotary_emb::rope_i_slow(x, cos, sin))
}

/// The table as `[1 or batch, tokens, width / 2]`.
fn used_part(rope: Rope, xs: &Tensor, table: &Tensor) -> Result<Tensor> {
    let fits = |positions: usize, half: usize| positions >= rope.tokens && 2 * half == rope.width;
    match *table.dims() {
        [positions, half] if fits(positions, half) => table.narrow(0, 0, rope.tokens)?.unsqueeze(0),
        [batch, positions, half] if fits(positions, half) && batch == xs.dim(0)? => {
            table.narrow(1, 0, rope.tokens)
        }
        _ => Err(Error::shape(
            "rope's table",
            table.dims(),
            format_args!("half a head wide, with a row for every token of {:?}", xs.dims()),
        )
        .into()),
    }
}

fn rotate(rope: Rope, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    require_float(xs)?;
    let (cos, sin) = (used_part(rope, xs, cos)?, used_part(rope, xs, sin)?);
    if !graph::tracks(&cos)
        && !graph::tracks(&sin)
        && let Some(op) = ops_for(&[xs, &cos, &sin])?.rope(rope, xs, &cos, &sin)?
    {
        return attach_fused("rope", &[Some(xs)], xs.dims(), op);
    }
    composed(rope, xs, &cos, &sin).map(graph::finish)
}

fn composed(rope: Rope, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let (dtype, half) = (working_dtype(xs), rope.width / 2);
    let head_dim = if rope.tokens_first { 2 } else { 1 };
    let (cos, sin) =
        (cos.to_dtype(dtype)?.unsqueeze(head_dim)?, sin.to_dtype(dtype)?.unsqueeze(head_dim)?);
    let (split, pair_dim) = if rope.interleaved { ([half, 2], 4) } else { ([2, half], 3) };
    let pairs = xs.to_dtype(dtype)?.reshape([&xs.dims()[..3], &split].concat())?;
    let (a, b) = (pairs.get_on_dim(pair_dim, 0)?, pairs.get_on_dim(pair_dim, 1)?);
    let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let second = (a.broadcast_mul(&sin)? + b.broadcast_mul(&cos)?)?;
    Tensor::stack(&[first, second], pair_dim)?.flatten_from(D::Minus2)?.to_dtype(xs.dtype())
}
