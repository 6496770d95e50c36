use super::{normal, on_threads, read, relative_error, widened};
use crate::fp8::NoiseKey;
use crate::kernels::adam::{Arrays, Coefficients, Means, Update};
use crate::kernels::blocks::Encoding::{self, *};
use crate::kernels::blocks::{Blocks, Grid, Span};
use crate::kernels::gradient::Gradient;
use crate::kernels::parallel::Threads;
use crate::kernels::simd::Isa;

const COEFFICIENTS: Coefficients = Coefficients {
    gradient_scale: 0.5,
    l2: 0.01,
    beta1: 0.9,
    gain1: 0.1,
    beta2: 0.99,
    gain2: 0.01,
    decay: 1e-3,
    step_size: 0.05,
    root_correction: 1.5,
    eps: 1e-6,
};

pub(super) const LAYOUTS: [[Encoding; 3]; 5] = [
    [F16, F32, F32],
    [F16, ScaledE4m3, PositiveF16],
    [F16, ScaledE4m3, PositiveRoot8],
    [Bf16, ScaledE4m3, PositiveF16],
    [F64, F32, F32],
];

fn blocks(values: &[f32], grid: Grid, encoding: Encoding) -> Blocks {
    Blocks::transcoded(
        Isa::Portable,
        Span::new(F32, bytemuck::cast_slice(values), &[]),
        grid,
        encoding,
    )
}

/// The weight and the moments after five steps.
fn run(isa: Isa, grid: Grid, layout: [Encoding; 3]) -> [Blocks; 3] {
    run_on(isa, grid, layout, normal)
}

pub(super) fn run_on(
    isa: Isa,
    grid: Grid,
    [weight, first, second]: [Encoding; 3],
    draw: fn(u64, usize) -> Vec<f32>,
) -> [Blocks; 3] {
    let mut arrays = [
        blocks(&draw(0, grid.len()), grid, weight),
        Blocks::zeros(first, grid),
        Blocks::zeros(second, grid),
    ];
    for step in 1..=5 {
        let gradient = blocks(&draw(step, grid.len()), grid, ScaledE4m3);
        let gradient = Gradient { grid, dense: &[gradient.as_ref()], rows: None };
        let [weight, first, second] = arrays.each_mut().map(Blocks::as_mut);
        Update {
            isa,
            gradient,
            coefficients: COEFFICIENTS,
            noise: NoiseKey::new(step),
            lazy: false,
            threads: Threads::CurrentPool,
        }
        .apply(
            Arrays { weight, master: None, first: Some(first), second: Some(second), peak: None },
            None,
        );
    }
    arrays
}

#[test]
fn every_encoding_follows_f32_with_the_same_bits_on_every_path_and_thread_count() {
    for grid in
        [Grid { rows: 9, cols: 7 }, Grid { rows: 3, cols: 257 }, Grid { rows: 100, cols: 576 }]
    {
        let start = normal(0, grid.len());
        let change = |weight: &Blocks| {
            read(weight).iter().zip(&start).map(|(w, start)| w - start).collect::<Vec<_>>()
        };
        let exact = run(Isa::Portable, grid, [F32; 3]);
        for layout in LAYOUTS {
            let reference = on_threads(1, || run(Isa::Portable, grid, layout));
            assert!(
                relative_error(&change(&reference[0]), &widened(&change(&exact[0]))) < 0.08,
                "{layout:?}"
            );
            for moment in [1, 2] {
                assert!(
                    relative_error(&read(&reference[moment]), &widened(&read(&exact[moment])))
                        < 0.1,
                    "{layout:?}"
                );
            }
            for isa in Isa::available() {
                for (found, expected) in
                    on_threads(3, || run(isa, grid, layout)).iter().zip(&reference)
                {
                    let (found, expected) = (found.as_ref(), expected.as_ref());
                    assert!(
                        found.bytes == expected.bytes && found.scales == expected.scales,
                        "{layout:?} on {isa:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_second_moment_never_rounds_to_zero_beside_a_large_one() {
    let grid = Grid { rows: 2, cols: 2 };
    for encoding in [PositiveF16, PositiveRoot8] {
        let stored = read(&blocks(&[1.0, 1e-30, 0.0, 0.0], grid, encoding));
        assert!(stored[1] > 0.0 && stored[1] < 1e-8 && stored[2..] == [0.0, 0.0], "{stored:?}");
    }
}

/// The weight, any first moment, and the means, after three factored steps.
fn run_factored(
    isa: Isa,
    grid: Grid,
    has_first: bool,
    terms: usize,
) -> (Vec<Vec<u8>>, [Vec<f32>; 2]) {
    let mut weight = blocks(&normal(0, grid.len()), grid, F16);
    let mut first = has_first.then(|| Blocks::zeros(ScaledE4m3, grid));
    let [mut rows, mut columns] = [vec![0.0; grid.rows], vec![0.0; grid.cols]];
    for step in 1..=3 {
        let own = [blocks(&normal(step, grid.len()), grid, ScaledE4m3), Blocks::zeros(F32, grid)];
        let gradient =
            Gradient { grid, dense: &own.each_ref().map(Blocks::as_ref)[..terms], rows: None };
        let l2 = if step == 2 { COEFFICIENTS.l2 } else { 0.0 };
        let (coefficients, noise) = (Coefficients { l2, ..COEFFICIENTS }, NoiseKey::new(step));
        let first = first.as_mut().map(Blocks::as_mut);
        Update { isa, gradient, coefficients, noise, lazy: false, threads: Threads::CurrentPool }
            .apply(
                Arrays { weight: weight.as_mut(), master: None, first, second: None, peak: None },
                Some(Means { rows: &mut rows, columns: &mut columns, limit: 4.0 }),
            );
    }
    (
        [Some(weight), first].iter().flatten().map(|own| own.as_ref().bytes.to_vec()).collect(),
        [rows, columns],
    )
}

/// A second term of zeros keeps a step off the tuned path.
#[test]
fn a_factored_step_has_the_same_bits_on_every_path_and_thread_count() {
    for grid in
        [Grid { rows: 9, cols: 7 }, Grid { rows: 3, cols: 257 }, Grid { rows: 100, cols: 576 }]
    {
        for has_first in [false, true] {
            let expected = on_threads(1, || run_factored(Isa::Portable, grid, has_first, 2));
            for isa in Isa::available() {
                assert!(
                    on_threads(3, || run_factored(isa, grid, has_first, 1)) == expected,
                    "{grid:?}"
                );
            }
        }
    }
}
