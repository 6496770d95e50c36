//! How the sizes of a model's layers decide what each rounds. docs/recipes.md gives the reasons.

use crate::param::{Fp8Mode, Role, Slot};

/// A layer with fewer inputs or outputs carries raw features or the final value, and costs almost nothing.
const NARROWEST_ROUNDED: usize = 16;
/// A network with a narrow layer and no weight of more values fits a function, and is no pretrained model.
const SMALL_WEIGHT: usize = 1 << 16;

pub(super) struct LayerSizes {
    has_wide_layer: bool,
    is_small_network: bool,
}

/// An adapter only corrects its base, and a block that had one unrounded would not fuse.
fn is_narrow(slot: &Slot) -> bool {
    !is_wide(slot) && !slot.is_adapter()
}

fn is_wide(slot: &Slot) -> bool {
    slot.shape.dims().iter().all(|&len| len >= NARROWEST_ROUNDED)
}

impl LayerSizes {
    pub fn of<'a>(slots: impl Iterator<Item = &'a Slot>) -> Self {
        let layers: Vec<_> = slots.filter(|slot| slot.has(Role::Linear)).collect();
        let has_wide_layer = layers.iter().any(|slot| is_wide(slot));
        let is_small_network = has_wide_layer
            && layers.iter().any(|slot| is_narrow(slot))
            && layers.iter().all(|slot| slot.shape.elem_count() <= SMALL_WEIGHT);
        Self { has_wide_layer, is_small_network }
    }

    pub fn mode_for(&self, slot: &Slot, mode: Fp8Mode) -> Fp8Mode {
        let is_unrounded = self.has_wide_layer && is_narrow(slot);
        Fp8Mode { is_unrounded, keeps_rounding: self.is_small_network, ..mode }
    }
}
