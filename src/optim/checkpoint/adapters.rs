//! The adapters among a checkpoint's variables.

use std::collections::BTreeMap;

use super::{Manifest, Saved, has_weight};
use crate::error::{Error, Result};
use crate::file::TensorFile;

/// What a manifest holds.
pub(super) fn settings(variables: &BTreeMap<String, Saved>) -> BTreeMap<String, String> {
    let of =
        |(name, saved): (&String, &Saved)| Some((name.clone(), saved.slot()?.adapts()?.settings));
    variables.iter().filter_map(of).collect()
}

/// Fails if the saved values would mean something else in the adapters that are attached.
pub(super) fn require_same(variables: &BTreeMap<String, Saved>, manifest: &Manifest) -> Result<()> {
    for (name, now) in settings(variables) {
        if let Some(saved) = manifest.adapters.get(&name).filter(|saved| **saved != now) {
            let reason = format!(
                "was trained with {saved}, but this adapter has {now}: attach it with the `Lora` of that run"
            );
            return Err(Error::mismatch(name, reason));
        }
    }
    Ok(())
}

/// Formats 1 to 4 may name an adapter's variables by the layer's path alone, without PEFT's prefix. This gives
/// them the names that they have in `variables`.
pub(super) fn migrate_names(
    variables: &BTreeMap<String, Saved>,
    file: &mut TensorFile,
    manifest: &mut Manifest,
) {
    for name in settings(variables).into_keys() {
        let shorter = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        let Some(old) =
            [name.as_str()].into_iter().chain(shorter).find(|old| has_weight(file, old))
        else {
            continue;
        };
        if variables.contains_key(old) {
            continue;
        }
        for key in file.names() {
            if let Some((array, _)) = key.split_once('/').filter(|(_, variable)| *variable == old) {
                file.rename(key.clone(), format!("{array}/{name}"));
            }
        }
        rename(&mut manifest.variables, old, &name);
        rename(&mut manifest.recipes, old, &name);
        rename(&mut manifest.frozen_groups, old, &name);
    }
}

fn rename<T>(entries: &mut BTreeMap<String, T>, old: &str, name: &str) {
    if let Some(entry) = entries.remove(old) {
        entries.insert(name.to_owned(), entry);
    }
}
