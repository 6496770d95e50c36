//! Turning what a store carries for one weight into the terms of its gradient.

use std::sync::Arc;

use bytemuck::cast_slice;

use super::parameter::Parameter;
use super::terms::Terms;
use crate::array::{Array, SparseRows};
use crate::error::Result;
use crate::fp8::NoiseKey;
use crate::kernels::blocks::Encoding;
use crate::kernels::simd::Isa;
use crate::param::carrier::{Contribution, Term};

/// Adds `contributions` to `terms`. On the CPU, the result does not depend on their order.
pub(super) fn add_all(
    isa: Isa,
    parameter: &Parameter,
    mut contributions: Vec<Arc<Contribution>>,
    terms: &mut Terms,
) -> Result<()> {
    // Two terms commute, unless they are rows that add to earlier ones.
    if contributions.len() > 2 || terms.rows.is_some() {
        contributions.sort_by_cached_key(|contribution| checksum(contribution));
    }
    let grid = parameter.whole_grid();
    for contribution in contributions {
        match &contribution.term {
            Term::Rows(rows) => terms.add_rows(rows, grid)?,
            Term::Packed(array) => terms.packed.push(array.clone()),
            Term::Deferred(product) => {
                // Kernels add the terms in order and in f32, so this early sum has their bits.
                if terms.packed.len() > 4 {
                    let so_far =
                        Terms { packed: std::mem::take(&mut terms.packed), ..Terms::default() };
                    let place = (grid, parameter.var.device());
                    terms.packed.push(so_far.summed(
                        isa,
                        place,
                        Encoding::F32,
                        NoiseKey::new(0),
                    )?);
                }
                terms.packed.push(Arc::new(product()?));
            }
        }
    }
    Ok(())
}

/// `None` on a GPU, where reading the values would make the host wait.
fn checksum(contribution: &Contribution) -> Option<u32> {
    let of = |parts: [&[u8]; 2]| {
        let mut hasher = crc32fast::Hasher::new();
        parts.into_iter().for_each(|part| hasher.update(part));
        hasher.finalize()
    };
    contribution.factors_checksum.or_else(|| match &contribution.term {
        Term::Packed(array) => {
            let blocks = Array::host(array).ok()?.as_ref();
            Some(of([blocks.bytes, cast_slice(blocks.scales)]))
        }
        Term::Rows(SparseRows::Host(rows)) => {
            Some(of([cast_slice(&rows.indices), cast_slice(&rows.values)]))
        }
        Term::Rows(_) | Term::Deferred(_) => None,
    })
}
