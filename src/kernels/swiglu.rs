//! SwiGLU: `silu(gate) * up`.

use super::activation::sigmoid;
use super::memory::generate;
use super::parallel::{TASK_ELEMENTS, rows_per_task};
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

pub(crate) fn forward(isa: Isa, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let [y] = generate(gate.len(), TASK_ELEMENTS, |range, [y]| {
        forward_run(isa, &gate[range.clone()], &up[range], y)
    });
    y
}

/// The gradients of `gate` and `up`.
pub(crate) fn backward(isa: Isa, gate: &[f32], up: &[f32], dy: &[f32]) -> [Vec<f32>; 2] {
    generate(dy.len(), TASK_ELEMENTS, |range, [d_gate, d_up]| {
        backward_run(isa, [gate, up, dy].map(|x| &x[range.clone()]), d_gate, d_up);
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
