//! One forward's share of one weight's gradient, and the sum of such shares.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::Tensor;

use super::Slot;
use crate::backend::{Array, Factor, GradientSum, SparseRows};
use crate::error::Result;
use crate::fp8::{Encoding, Grid, NoiseKey};
use crate::sync::{self, lock};

pub(crate) type Parcel = Vec<Arc<Contribution>>;

#[derive(Clone)]
pub(crate) enum Piece {
    Packed(Arc<Array>),
    /// Makes the packed gradient from factors that are smaller than it.
    Deferred(Arc<dyn Fn() -> Result<Array> + Send + Sync>),
    Rows(SparseRows),
}

impl Piece {
    /// `factor` is not negative.
    pub fn scaled(self, factor: f64, grid: Grid) -> Result<Self> {
        Ok(match self {
            Self::Packed(array) => Self::Packed(Arc::new(array.scaled(factor)?)),
            Self::Deferred(product) => Self::Deferred(Arc::new(move || product()?.scaled(factor))),
            Self::Rows(rows) => Self::Rows(rows.scaled(factor, grid)?),
        })
    }
}

/// What the store that carries a contribution has under the weight's variable.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shown {
    /// A [marker](super::marker).
    Marker,
    /// A dense copy, which is the sum of all that has this number.
    Dense { pass: u64 },
}

pub(crate) struct Contribution {
    pub slot: Arc<Slot>,
    piece: Mutex<Piece>,
    /// A checksum of the factors of a piece that might have been deferred.
    factors_checksum: Option<u32>,
    /// A `HashMap` keeps no order.
    pub(super) order: u64,
    pub(super) shown: OnceLock<Shown>,
    seen: AtomicBool,
}

impl Contribution {
    pub fn new(slot: &Arc<Slot>, piece: Piece) -> Arc<Self> {
        Self::with_checksum(slot, piece, None)
    }

    fn with_checksum(slot: &Arc<Slot>, piece: Piece, factors_checksum: Option<u32>) -> Arc<Self> {
        slot.count_gradient();
        Arc::new(Self {
            slot: slot.clone(),
            piece: Mutex::new(piece),
            factors_checksum,
            order: sync::tick(),
            shown: OnceLock::new(),
            seen: AtomicBool::new(false),
        })
    }

    /// Whether the factors are much smaller than their product.
    pub fn may_defer(slot: &Slot, [dy, x]: [&Factor; 2]) -> bool {
        2 * (dy.size_in_bytes() + x.size_in_bytes()) < slot.shape.elem_count()
    }

    /// The gradient that `product` makes of two factors.
    ///
    /// A layer that is applied many times would hold a packed gradient for each. So once it has a few,
    /// small factors are kept in their place. The optimizer gets the same bits either way.
    pub fn of_product(
        slot: &Arc<Slot>,
        [dy, x]: [&Factor; 2],
        product: impl Fn(&Factor, &Factor) -> Result<Array> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let is_small = Self::may_defer(slot, [dy, x]);
        let piece = if is_small && slot.live_gradients() >= 2 {
            // The caller's input may be written again before the step.
            let (dy, x) = (dy.clone(), x.unshared()?);
            Piece::Deferred(Arc::new(move || product(&dy, &x)))
        } else {
            Piece::Packed(Arc::new(product(dy, x)?))
        };
        let checksum = if is_small { Factor::checksum([dy, x])? } else { None };
        Ok(Self::with_checksum(slot, piece, checksum))
    }

    /// `None` if the store has nothing for it under the variable.
    pub fn shown(&self) -> Option<Shown> {
        self.shown.get().copied()
    }

    /// Multiplies the gradient by `factor`, which is not negative.
    pub fn scale(&self, factor: f64) -> Result<()> {
        let piece = lock(&self.piece).clone();
        *lock(&self.piece) = piece.scaled(factor, self.slot.grid())?;
        Ok(())
    }

    /// The pieces of one weight's `contributions`, in an order that does not depend on the threads, unless
    /// finding one would make the host wait. Two commute, unless they `follow_rows`.
    pub fn pieces(contributions: &[Arc<Self>], follow_rows: bool) -> Vec<Piece> {
        let mut pieces: Vec<_> = contributions
            .iter()
            .map(|own| (own.factors_checksum, lock(&own.piece).clone()))
            .collect();
        if pieces.len() > 2 || follow_rows {
            pieces.sort_by_cached_key(|(checksum, piece)| {
                checksum.or_else(|| match piece {
                    Piece::Packed(array) => array.checksum(),
                    Piece::Rows(rows) => rows.checksum(),
                    Piece::Deferred(_) => None,
                })
            });
        }
        pieces.into_iter().map(|(_, piece)| piece).collect()
    }

    /// The sum of one weight's `contributions`, of which there are some, as an F32 tensor.
    pub fn dense_sum(contributions: &[Arc<Self>]) -> Result<Tensor> {
        let (slot, mut terms) = (&contributions[0].slot, GradientSum::default());
        add_pieces(slot, Self::pieces(contributions, false), &mut terms)?;
        terms.densified(slot.shape.dims(), &slot.device)
    }

    /// Notes that an optimizer has found this in a store.
    pub fn mark_seen(&self, is_by_owner: bool) {
        if !self.seen.swap(true, Ordering::Relaxed) && self.is_shown_dense() {
            self.slot.mirror.note_seen(is_by_owner);
        }
    }

    fn is_shown_dense(&self) -> bool {
        matches!(self.shown(), Some(Shown::Dense { .. }))
    }
}

impl Drop for Contribution {
    fn drop(&mut self) {
        self.slot.forget_gradient();
        // candle's `backward_step` drops its store right after the update.
        if self.is_shown_dense() && !std::thread::panicking() {
            self.slot.undo_foreign_step();
        }
    }
}

/// Adds `pieces` of the gradient of `slot` to `terms`.
pub(crate) fn add_pieces(slot: &Slot, pieces: Vec<Piece>, terms: &mut GradientSum) -> Result<()> {
    for piece in pieces {
        match piece {
            Piece::Rows(rows) => terms.add_rows(&rows, slot.grid())?,
            Piece::Packed(array) => terms.packed.push(array),
            Piece::Deferred(product) => {
                // Kernels add the terms in order and in f32, so this early sum has their bits.
                if terms.packed.len() > 4 {
                    let so_far = GradientSum {
                        packed: std::mem::take(&mut terms.packed),
                        ..GradientSum::default()
                    };
                    let noise = NoiseKey::new(0);
                    terms.packed.push(so_far.summed(
                        slot.grid(),
                        &slot.device,
                        Encoding::F32,
                        noise,
                    )?);
                }
                terms.packed.push(Arc::new(product()?));
            }
        }
    }
    Ok(())
}
