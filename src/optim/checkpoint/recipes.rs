//! The recipes of a checkpoint's layers.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Saved;
use crate::backend;
use crate::error::{Result, list, warn};
use crate::fp8::Recipe;
use crate::optim::AnyAdam;
use crate::param::{Fp8Mode, Slot};

/// The converted layers of a checkpoint, by the names of their weights.
pub(super) struct Layers(BTreeMap<String, Arc<Slot>>);

impl AnyAdam {
    /// Has checkpoints keep the recipe of a layer whose weight they may leave out.
    pub(crate) fn note_frozen_layer(&mut self, slot: &Arc<Slot>) {
        self.frozen_layers.push(Arc::downgrade(slot));
    }

    pub(super) fn layers_of(&self, variables: &BTreeMap<String, Saved>) -> Layers {
        let frozen = self.frozen_layers.iter().filter_map(Weak::upgrade);
        let frozen = frozen.filter_map(|slot| Some((slot.name()?, slot)));
        let saved = variables.iter().filter_map(|(name, saved)| {
            Some((name.clone(), saved.slot().filter(|slot| slot.mode().is_some())?))
        });
        Layers(frozen.chain(saved).collect())
    }
}

/// A layer whose recipe is not the one that a checkpoint has for it.
pub(super) struct Difference {
    name: String,
    slot: Arc<Slot>,
    saved: Recipe,
}

impl Layers {
    /// What a manifest holds.
    pub fn recipes(self) -> BTreeMap<String, String> {
        let named = |(name, slot): (String, Arc<Slot>)| {
            let recipe = slot.mode()?.recipe;
            (recipe != Recipe::default()).then(|| (name, recipe.to_string()))
        };
        self.0.into_iter().filter_map(named).collect()
    }

    /// It fails on a recipe that this release does not know, or that a layer would take and its device lacks.
    pub fn differences(self, recipes: &BTreeMap<String, String>) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for (name, slot) in self.0 {
            let saved = recipes.get(&name).map_or(Ok(Recipe::default()), |text| text.parse())?;
            if let Some(mode) = slot.mode().filter(|mode| mode.recipe != saved) {
                if mode.accepts(saved) {
                    let arithmetic = Fp8Mode::new(false, Some(saved)).arithmetic();
                    backend::of(&slot.device)?.gemm_name(&slot.device, arithmetic)?;
                }
                differences.push(Difference { name, slot, saved });
            }
        }
        Ok(differences)
    }
}

pub(super) fn restore(differences: Vec<Difference>) {
    let mut names_by_outcome: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for Difference { name, slot, saved } in differences {
        slot.suggest_recipe(saved);
        let base = slot.adapts().and_then(|adapts| adapts.base.upgrade());
        let outcome = match slot.mode() {
            Some(mode) if mode.recipe != saved => match slot.fp8() {
                Some(_) => format!("keep the {} recipe, as their `Config` asks", mode.recipe),
                None => "keep the head that their `Config` asks for".to_owned(),
            },
            _ if base.is_some_and(|base| base.is_constant_without(saved)) => format!(
                "now have the checkpoint's {saved} recipe. For their base to have it too, build that in `frozen_as_fp8_with`"
            ),
            _ => format!("now have the checkpoint's {saved} recipe"),
        };
        names_by_outcome.entry(outcome).or_default().push(name);
    }
    for (outcome, names) in names_by_outcome {
        warn(format_args!("the checkpoint has another recipe: {} {outcome}", list(&names)));
    }
}
