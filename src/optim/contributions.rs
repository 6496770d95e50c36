//! Turning what a store carries for one weight into the terms of its gradient.

use std::sync::Arc;

use super::trained_var::TrainedVar;
use crate::backend::GradientSum;
use crate::error::Result;
use crate::fp8::{Encoding, NoiseKey};
use crate::param::carrier::{Contribution, Piece};

/// Adds `contributions` to `terms`. If they have checksums, their order does not matter.
pub(super) fn add_all(
    variable: &TrainedVar,
    mut contributions: Vec<Arc<Contribution>>,
    terms: &mut GradientSum,
) -> Result<()> {
    // Two terms commute, unless they are rows that add to earlier ones.
    if contributions.len() > 2 || terms.rows.is_some() {
        contributions.sort_by_cached_key(|contribution| contribution.checksum());
    }
    let grid = variable.whole_grid();
    for contribution in contributions {
        match &contribution.piece {
            Piece::Rows(rows) => terms.add_rows(rows, grid)?,
            Piece::Packed(array) => terms.packed.push(array.clone()),
            Piece::Deferred(product) => {
                // Kernels add the terms in order and in f32, so this early sum has their bits.
                if terms.packed.len() > 4 {
                    let so_far = GradientSum {
                        packed: std::mem::take(&mut terms.packed),
                        ..GradientSum::default()
                    };
                    let (device, noise) = (variable.var.device(), NoiseKey::new(0));
                    terms.packed.push(so_far.summed(grid, device, Encoding::F32, noise)?);
                }
                terms.packed.push(Arc::new(product()?));
            }
        }
    }
    Ok(())
}
