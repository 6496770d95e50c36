use super::engine::{Engine, PANEL};

/// Combines the integer steps that each lane has in its slabs into one, such that the product of two
/// lanes' steps bounds the rounding of their whole sum: the fourth root of the sum of fourth powers.
pub(super) struct StepSums {
    engine: Engine,
    /// Empty for an engine that does not round.
    powers: Vec<[f64; PANEL]>,
}

impl StepSums {
    pub fn new(engine: Engine, lanes: usize) -> Self {
        let panels = if engine.rounds() { lanes.div_ceil(PANEL) } else { 0 };
        Self { engine, powers: vec![[0.0; PANEL]; panels] }
    }

    /// Adds a packed slab of `depth`.
    pub fn add(&mut self, panels: &[f32], depth: usize) {
        for (powers, panel) in
            self.powers.iter_mut().zip(panels.chunks(self.engine.panel_len(depth)))
        {
            for (power, &step) in powers.iter_mut().zip(panel) {
                let square = f64::from(step) * f64::from(step);
                *power += square * square;
            }
        }
    }

    pub fn finish(self) -> Vec<[f32; PANEL]> {
        self.powers.iter().map(|powers| powers.map(|power| power.sqrt().sqrt() as f32)).collect()
    }
}
