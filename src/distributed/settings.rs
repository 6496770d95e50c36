//! What must be the same on every rank, in a form that can be compared.

use candle_core::Var;

use crate::error::{Error, Result};
use crate::optim::AnyAdam;

/// Compared at every step, since different rates would let the weights drift apart in silence.
pub(super) fn fingerprint(optimizer: &AnyAdam) -> u64 {
    crc32fast::hash(optimizer.shared_settings().as_bytes()).into()
}

/// Compared at the start.
pub(super) fn description(
    optimizer: &AnyAdam,
    variables: &[(String, Var)],
    sharded: bool,
) -> String {
    let mut lines = format!("their kind of optimizer\t{sharded}\n");
    for (name, var) in variables {
        lines += &format!(
            "the variable `{}`\t{:?} {:?}\n",
            name.escape_debug(),
            var.shape(),
            var.dtype()
        );
    }
    for own in optimizer.variables() {
        let recipe =
            own.slot().and_then(|slot| slot.fp8()).map(|mode| (mode.recipe, mode.is_chosen));
        let kind = (own.is_precise(), recipe, own.is_statistic());
        lines += &format!("how they train `{}`\t{kind:?}\n", own.name().escape_debug());
    }
    lines + &optimizer.shared_settings()
}

/// Names the first thing in which a description differs from rank 0's.
pub(super) fn require_same(descriptions: &[Vec<u8>]) -> Result<()> {
    let Some(rank) = descriptions.iter().position(|other| *other != descriptions[0]) else {
        return Ok(());
    };
    let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&descriptions[rank]));
    let only_in = |a: &str, b: &str| {
        let theirs: std::collections::HashSet<_> = b.lines().collect();
        Some(a.lines().find(|line| !theirs.contains(line))?.split('\t').next()?.to_owned())
    };
    let label = only_in(&first, &other).or_else(|| only_in(&other, &first)).unwrap_or_default();
    Err(Error::RanksDiffer { what: format!("{label} (ranks 0 and {rank})") })
}
