use super::micro::{Gemm, PANEL};

/// The most panels of a [`StepSums`], and of a strip.
pub(super) const MOST_PANELS: usize = 15;

/// Combines the integer steps that each row has in its slabs into one, such that the product of two
/// rows' steps bounds the rounding of their whole sum: the fourth root of the sum of fourth powers.
pub(super) struct StepSums {
    gemm: Gemm,
    powers: [[f64; PANEL]; MOST_PANELS],
    /// None for a micro-kernel that does not round.
    panels: usize,
}

impl StepSums {
    pub fn new(gemm: Gemm, rows: usize) -> Self {
        let panels = if gemm.is_exact() { 0 } else { rows.div_ceil(PANEL) };
        Self { gemm, powers: [[0.0; PANEL]; MOST_PANELS], panels }
    }

    /// Adds a packed slab of `depth`.
    pub fn add(&mut self, panels: &[f32], depth: usize) {
        let panels = panels.chunks(self.gemm.kernel.panel_len(depth));
        for (powers, panel) in self.powers[..self.panels].iter_mut().zip(panels) {
            for (power, &step) in powers.iter_mut().zip(panel) {
                let square = f64::from(step) * f64::from(step);
                *power += square * square;
            }
        }
    }

    /// The steps of the rows whose slabs were added, which have these `scales` or none.
    pub fn finish(&self, scales: &[f32]) -> Vec<[f32; PANEL]> {
        let root = |power: f64| power.sqrt().sqrt() as f32;
        let mut steps: Vec<_> =
            self.powers[..self.panels].iter().map(|powers| powers.map(root)).collect();
        for (step, scale) in steps.as_flattened_mut().iter_mut().zip(scales) {
            *step *= scale;
        }
        steps
    }
}
