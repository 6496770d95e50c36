//! SwiGLU: `silu(gate) * up`.

use super::activation::sigmoid;
use super::cast::Elements;
use super::floats::{Floats, Width, map_rows};
use super::memory::generate;
use super::parallel::rows_per_task;
use super::simd::{Isa, Simd, Vector, each_vector, vectorised};

fn forward_run(isa: Isa, gate: &[f32], up: &[f32], y: &mut [f32]) {
    vectorised!(isa, |s| each_vector!(y.len(), |at| {
        let gate = s.load(gate, at);
        s.store(y, at, gate * sigmoid(s, gate) * s.load(up, at));
    }));
}

fn backward_run(isa: Isa, [gate, up, dy]: [&[f32]; 3], d_gate: &mut [f32], d_up: &mut [f32]) {
    vectorised!(isa, |s| each_vector!(dy.len(), |at| {
        let (gate, one) = (s.load(gate, at), s.splat(1.0));
        let open = sigmoid(s, gate);
        let passed = s.load(dy, at) * open;
        s.store(d_gate, at, passed * s.load(up, at) * (one + gate * (one - open)));
        s.store(d_up, at, passed * gate);
    }));
}

pub(crate) fn forward(isa: Isa, operands: [Elements; 2], width: Width) -> Floats {
    let [y] = map_rows(isa, operands, 1, width, |_, [gate, up], [y]| forward_run(isa, gate, up, y));
    y
}

/// The gradients of the gate and the up, from those two and the output's.
pub(crate) fn backward(isa: Isa, operands: [Elements; 3], width: Width) -> [Floats; 2] {
    map_rows(isa, operands, 1, width, |_, operands, [d_gate, d_up]| {
        backward_run(isa, operands, d_gate, d_up);
    })
}

/// Each row of `x` holds `width` gates, then `width` ups.
pub(crate) fn forward_joined(isa: Isa, x: &[f32], width: usize) -> Vec<f32> {
    let [y] = generate(x.len() / 2, rows_per_task(width) * width, |range, [y]| {
        for (x, y) in x[2 * range.start..].chunks(2 * width).zip(y.chunks_mut(width)) {
            forward_run(isa, &x[..width], &x[width..], y);
        }
    });
    y
}

pub(crate) fn backward_joined(isa: Isa, x: &[f32], dy: &[f32], width: usize) -> Vec<f32> {
    let [dx] = generate(x.len(), 2 * rows_per_task(width) * width, |range, [dx]| {
        let rows = x[range.start..].chunks(2 * width).zip(dy[range.start / 2..].chunks(width));
        for ((x, dy), dx) in rows.zip(dx.chunks_mut(2 * width)) {
            let (d_gate, d_up) = dx.split_at_mut(width);
            backward_run(isa, [&x[..width], &x[width..], dy], d_gate, d_up);
        }
    });
    dx
}
