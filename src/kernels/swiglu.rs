//! SwiGLU: `silu(gate) * up`.

use super::parallel::{self, TASK_ELEMENTS, rows_per_task};
use super::simd::{Isa, Simd, each_vector, vectorised};

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.splat(1.0) / (s.splat(1.0) + s.exp(s.splat(0.0) - x))
}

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
    let mut y = vec![0.0; gate.len()];
    let inputs = gate.chunks(TASK_ELEMENTS).zip(up.chunks(TASK_ELEMENTS));
    parallel::for_each(inputs.zip(y.chunks_mut(TASK_ELEMENTS)), |((gate, up), y)| {
        forward_run(isa, gate, up, y);
    });
    y
}

/// The gradients of `gate` and `up`.
pub(crate) fn backward(isa: Isa, gate: &[f32], up: &[f32], dy: &[f32]) -> [Vec<f32>; 2] {
    let (mut d_gate, mut d_up) = (vec![0.0; dy.len()], vec![0.0; dy.len()]);
    let outputs = d_gate.chunks_mut(TASK_ELEMENTS).zip(d_up.chunks_mut(TASK_ELEMENTS));
    parallel::for_each(outputs.enumerate(), |(task, (d_gate, d_up))| {
        let inputs = [gate, up, dy].map(|x| &x[task * TASK_ELEMENTS..][..d_up.len()]);
        backward_run(isa, inputs, d_gate, d_up);
    });
    [d_gate, d_up]
}

/// Each row of `x` holds `width` gates, then `width` ups.
pub(crate) fn forward_joined(isa: Isa, x: &[f32], width: usize) -> Vec<f32> {
    let chunk = rows_per_task(width) * width;
    let mut y = vec![0.0; x.len() / 2];
    parallel::for_each(x.chunks(2 * chunk).zip(y.chunks_mut(chunk)), |(x, y)| {
        for (x, y) in x.chunks(2 * width).zip(y.chunks_mut(width)) {
            forward_run(isa, &x[..width], &x[width..], y);
        }
    });
    y
}

pub(crate) fn backward_joined(isa: Isa, x: &[f32], dy: &[f32], width: usize) -> Vec<f32> {
    let chunk = rows_per_task(width) * width;
    let mut dx = vec![0.0; x.len()];
    let tasks = x.chunks(2 * chunk).zip(dy.chunks(chunk)).zip(dx.chunks_mut(2 * chunk));
    parallel::for_each(tasks, |((x, dy), dx)| {
        for ((x, dy), dx) in x.chunks(2 * width).zip(dy.chunks(width)).zip(dx.chunks_mut(2 * width))
        {
            let (d_gate, d_up) = dx.split_at_mut(width);
            backward_run(isa, [&x[..width], &x[width..], dy], d_gate, d_up);
        }
    });
    dx
}
