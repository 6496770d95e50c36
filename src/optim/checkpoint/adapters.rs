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

/// Files from before format 5 may name an adapter's variables by the layer's path alone, without PEFT's prefix.
/// This gives each such name that a file `has`, with the one that `variables` use.
fn old_names(
    variables: &BTreeMap<String, Saved>,
    has: impl Fn(&str) -> bool,
) -> Vec<(String, String)> {
    let with_old_name = |name: String| {
        let shorter = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        let old = [name.as_str()].into_iter().chain(shorter).find(|old| has(old))?.to_owned();
        (!variables.contains_key(&old)).then_some((old, name))
    };
    settings(variables).into_keys().filter_map(with_old_name).collect()
}

/// Renames the [`old_names`] of a file of plain weights.
pub(super) fn migrate_weights(variables: &BTreeMap<String, Saved>, file: &mut TensorFile) {
    for (old, name) in old_names(variables, |name| file.info(name).is_ok()) {
        file.rename(old, name);
    }
}

/// Renames the [`old_names`] of a checkpoint.
pub(super) fn migrate_checkpoint(
    variables: &BTreeMap<String, Saved>,
    file: &mut TensorFile,
    manifest: &mut Manifest,
) {
    for (old, name) in old_names(variables, |name| has_weight(file, name)) {
        for key in file.names() {
            if let Some((array, _)) = key.split_once('/').filter(|(_, variable)| *variable == old) {
                file.rename(key.clone(), format!("{array}/{name}"));
            }
        }
        rename(&mut manifest.variables, &old, &name);
        rename(&mut manifest.recipes, &old, &name);
        rename(&mut manifest.frozen_groups, &old, &name);
    }
}

fn rename<T>(entries: &mut BTreeMap<String, T>, old: &str, name: &str) {
    if let Some(entry) = entries.remove(old) {
        entries.insert(name.to_owned(), entry);
    }
}
