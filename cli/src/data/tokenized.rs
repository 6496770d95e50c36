//! Records that are tokenized already, as transformers' and TRL's trainers take them.

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use msamp::models::IGNORE_INDEX;

use super::UNSCORED;
use crate::chat::list;

fn integers(value: &Value, name: &str) -> Result<Vec<i64>> {
    let integer = |item: &Value| i64::try_from(item.clone()).ok();
    let all: Option<_> = list(value, name)?.iter().map(integer).collect();
    all.with_context(|| format!("`{name}` must be a list of whole numbers"))
}

/// The ids without their padding, marked where they are not scored. `field` gives a record's value by name.
pub(super) fn marked<'a>(field: impl Fn(&str) -> Option<&'a Value>) -> Result<Vec<u32>> {
    let ids = integers(field("input_ids").unwrap_or(&Value::UNDEFINED), "input_ids")?;
    let beside = |name: &str| {
        let values = field(name).map(|value| integers(value, name)).transpose()?;
        let length = values.as_ref().map_or(ids.len(), Vec::len);
        ensure!(
            length == ids.len(),
            "`{name}` has {length} entries, and `input_ids` has {}",
            ids.len()
        );
        Ok(values)
    };
    let labels = beside("labels")?;
    let [attended, completion, assistant] =
        ["attention_mask", "completion_mask", "assistant_masks"].map(beside);
    let (attended, masks) = (attended?, [completion?, assistant?]);
    let allows =
        |mask: &Option<Vec<i64>>, at: usize| mask.as_ref().is_none_or(|mask| mask[at] != 0);
    let token = |at: usize| {
        let (id, label) = (ids[at], labels.as_ref().map_or(ids[at], |labels| labels[at]));
        ensure!(
            label == id || label == IGNORE_INDEX,
            "`labels` has {label} where `input_ids` has {id}: as in transformers, each label is its \
             position's own id, not shifted, or {IGNORE_INDEX}"
        );
        let id = u32::try_from(id).ok().filter(|&id| id < UNSCORED);
        let id =
            id.with_context(|| format!("`input_ids` has {}, which is no token's id", ids[at]))?;
        let is_scored = label != IGNORE_INDEX && masks.iter().all(|mask| allows(mask, at));
        Ok(if is_scored { id } else { id | UNSCORED })
    };
    (0..ids.len()).filter(|&at| allows(&attended, at)).map(token).collect()
}
