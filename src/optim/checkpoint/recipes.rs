//! The recipes of a checkpoint's layers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Saved;
use crate::error::{Result, list, warn};
use crate::fp8::Recipe;
use crate::param::Slot;

/// What a manifest holds for `variables`.
pub(super) fn of(variables: &BTreeMap<String, Saved>) -> BTreeMap<String, String> {
    let named = |(name, saved): (&String, &Saved)| {
        let recipe = saved.converted_slot()?.fp8()?.recipe;
        (recipe != Recipe::default()).then(|| (name.clone(), recipe.to_string()))
    };
    variables.iter().filter_map(named).collect()
}

/// A converted layer whose recipe is not the one that a checkpoint has for it.
pub(super) struct Difference {
    name: String,
    slot: Arc<Slot>,
    saved: Recipe,
}

/// It fails on a recipe that this release does not know.
pub(super) fn differences(
    variables: &BTreeMap<String, Saved>,
    recipes: &BTreeMap<String, String>,
) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    for (name, variable) in variables {
        let Some(slot) = variable.converted_slot() else { continue };
        let saved = recipes.get(name).map_or(Ok(Recipe::default()), |text| text.parse())?;
        if slot.fp8().is_some_and(|mode| mode.recipe != saved) {
            differences.push(Difference { name: name.clone(), slot, saved });
        }
    }
    Ok(differences)
}

pub(super) fn restore(differences: Vec<Difference>) {
    let mut names_by_outcome: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for Difference { name, slot, saved } in differences {
        slot.suggest_recipe(saved);
        let outcome = match slot.fp8() {
            Some(mode) if mode.recipe != saved => {
                format!("keep the {} scales that `Config::recipe` chose", mode.recipe)
            }
            _ => format!("now have the checkpoint's {saved} scales"),
        };
        names_by_outcome.entry(outcome).or_default().push(name);
    }
    for (outcome, names) in names_by_outcome {
        warn(format_args!(
            "the checkpoint was trained by another recipe: {} {outcome}",
            list(&names)
        ));
    }
}
