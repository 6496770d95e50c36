use super::matrix::Matrix;
use super::micro::{Gemm, PANEL};

/// Combines the integer steps that each row has in its slabs into one, such that the product of two
/// rows' steps bounds the rounding of their whole sum: the fourth root of the sum of fourth powers.
pub(super) struct StepSums {
    gemm: Gemm,
    /// Empty for a micro-kernel that does not round.
    powers: Vec<[f64; PANEL]>,
}

impl StepSums {
    pub fn new(gemm: Gemm, rows: usize) -> Self {
        let panels = if gemm.kernel.rounding().is_some() { rows.div_ceil(PANEL) } else { 0 };
        Self { gemm, powers: vec![[0.0; PANEL]; panels] }
    }

    /// Adds a packed slab of `depth`.
    pub fn add(&mut self, panels: &[f32], depth: usize) {
        for (powers, panel) in
            self.powers.iter_mut().zip(panels.chunks(self.gemm.kernel.panel_len(depth)))
        {
            for (power, &step) in powers.iter_mut().zip(panel) {
                let square = f64::from(step) * f64::from(step);
                *power += square * square;
            }
        }
    }

    /// The steps of `matrix`, whose slabs were added.
    pub fn finish(self, matrix: Matrix) -> Vec<[f32; PANEL]> {
        let root = |power: f64| power.sqrt().sqrt() as f32;
        let mut steps: Vec<_> = self.powers.iter().map(|powers| powers.map(root)).collect();
        for (step, scale) in steps.as_flattened_mut().iter_mut().zip(matrix.row_scales) {
            *step *= scale;
        }
        steps
    }
}
