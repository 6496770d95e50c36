use candle_core::{D, Result, Tensor};

use crate::kernels::simd::Isa;
use crate::kernels::swiglu as kernel;
use crate::nn::{is_fusable, require_float};
use crate::param::graph::{self, Backward};
use crate::{Error, host};

/// SwiGLU of two tensors of one shape: `silu(gate) * up`, fused.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    require_float(gate)?;
    if !is_fusable(&[gate, up]) || gate.shape() != up.shape() {
        return super::silu(gate)?.mul(up).map(graph::finish);
    }
    let isa = Isa::selected()?;
    let y = host::with_f32([gate, up], |[gate, up]| kernel::forward(isa, gate, up))?;
    let saved = [gate.detach(), up.detach()];
    let backward = move |Backward { dy, .. }: Backward| {
        let [gate, up] = &saved;
        let [d_gate, d_up] =
            host::with_f32([gate, up, dy], |[gate, up, dy]| kernel::backward(isa, gate, up, dy))?;
        Ok(vec![Some(host::tensor_like(d_gate, gate)), Some(host::tensor_like(d_up, up))])
    };
    let value = (host::storage(y, gate.dtype()), gate.dims());
    Ok(graph::attach("swiglu", &[Some(gate), Some(up)], value, backward)?)
}

/// SwiGLU of a tensor whose last dimension holds the gates, then the ups; fused.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let joined = xs.dim(D::Minus1)?;
    if !joined.is_multiple_of(2) {
        return Err(Error::invalid("the last dimension of swiglu's input", joined, "even").into());
    }
    let width = joined / 2;
    if !is_fusable(&[xs]) {
        return silu_mul(&xs.narrow(D::Minus1, 0, width)?, &xs.narrow(D::Minus1, width, width)?);
    }
    let isa = Isa::selected()?;
    let y = host::with_f32([xs], |[x]| kernel::forward_joined(isa, x, width))?;
    let x = xs.detach();
    let backward = move |Backward { dy, .. }: Backward| {
        let dx = host::with_f32([&x, dy], |[x, dy]| kernel::backward_joined(isa, x, dy, width))?;
        Ok(vec![Some(host::tensor_like(dx, &x))])
    };
    let dims = [&xs.dims()[..xs.rank() - 1], &[width]].concat();
    Ok(graph::attach("swiglu", &[Some(xs)], (host::storage(y, xs.dtype()), &dims), backward)?)
}
