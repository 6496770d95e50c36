//! How a converted layer multiplies, and how its recipe reaches weights that are in no VarMap.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::Tensor;

use super::Slot;
use crate::backend::{Fp8Weight, Weight};
use crate::fp8::Recipe;

thread_local! {
    static FP8_CONSTANTS: RefCell<Vec<Weak<Slot>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub(crate) struct Fp8Mode {
    pub exact: bool,
    pub recipe: Recipe,
    /// Whether the user named the recipe. If not, it may follow a checkpoint or an adapter.
    pub is_chosen: bool,
}

impl Fp8Mode {
    pub fn new(exact: bool, chosen: Option<Recipe>) -> Self {
        Self { exact, recipe: chosen.unwrap_or_default(), is_chosen: chosen.is_some() }
    }
}

impl Slot {
    /// A private slot that keeps only `codes` of `tensor`.
    pub fn in_fp8(tensor: &Tensor, codes: Fp8Weight, mode: Fp8Mode) -> Arc<Self> {
        let slot = Self::private(tensor);
        slot.state().weight = Weight::Fp8(codes);
        slot.convert(mode);
        FP8_CONSTANTS.with_borrow_mut(|known| {
            known.retain(|slot| slot.strong_count() > 0);
            known.push(Arc::downgrade(&slot));
        });
        slot
    }

    pub fn convert(&self, mode: Fp8Mode) {
        self.state().fp8 = Some(mode);
        if mode.is_chosen {
            self.pass_on_recipe(mode.recipe);
        }
    }

    /// Takes `recipe`, if the slot is converted and the user chose none for it.
    pub fn suggest_recipe(&self, recipe: Recipe) {
        if let Some(mode) = self.fp8().filter(|mode| !mode.is_chosen) {
            self.state().fp8 = Some(Fp8Mode { recipe, ..mode });
            self.pass_on_recipe(recipe);
        }
    }

    /// Marks this slot as an adapter of `base`.
    pub fn set_base(&self, base: &Arc<Self>) {
        self.state().base = Arc::downgrade(base);
    }

    /// A base that is stored in FP8 is in no VarMap, so only its adapter can tell it the recipe.
    fn pass_on_recipe(&self, recipe: Recipe) {
        let Some(base) = self.state().base.upgrade() else { return };
        if matches!(base.weight(), Weight::Fp8(_)) && !base.is_sharded() {
            base.suggest_recipe(recipe);
        }
    }

    /// A warning, if living slots that this thread made with [`Self::in_fp8`] lack `recipe` by default.
    pub fn constants_without(recipe: Recipe) -> Option<String> {
        let count = FP8_CONSTANTS.with_borrow(|known| {
            let modes = known.iter().filter_map(|slot| slot.upgrade()?.fp8());
            modes.filter(|mode| !mode.is_chosen && mode.recipe != recipe).count()
        });
        (count > 0).then(|| {
            format!(
                "{count} layer(s) from `frozen_as_fp8` have no converted adapter, and lack {recipe} \
                 scales. If they are this model's, build them in `frozen_as_fp8_with`"
            )
        })
    }
}
