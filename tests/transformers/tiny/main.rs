//! Tiny models of candle-transformers against PyTorch, whose figures are in a fixture.
//! `tests/transformers/run.sh` builds this in a project of its own, made with `msamp vendor`.

mod activations;
mod batch_norm;
mod batches;
mod caches;
mod compare;
mod configs;
mod controls;
mod decoders;
mod derived;
mod fixture;
mod heads;
mod images;
mod methods;
mod models;
mod positions;
mod training;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use fixture::Case;
use models::{Model, module_of};

/// In place of a module, for a case that is less than a model.
const PART: &str = "part";

/// Returns a row of the table in docs/stock-models.md.
fn check(name: &str, case: &Case) -> Result<String> {
    let mut model = Model::of(name, case)?;
    let errors = compare::with_pytorch(case, &mut model)?;
    let row = format!("| `{name}` | {:.0e} | {:.0e} |", errors.loss, errors.gradient);
    if module_of(name) == PART || name == "resnet/training" {
        return Ok(format!("{row} | |"));
    }
    let (steps, rate) = match module_of(name) {
        // It has no tiny form.
        "resnet" => (1, 6e-5),
        // Its head divides by the root of the width.
        "t5" => (15, 1e-2),
        // Its depths start almost equal.
        "depth_anything_v2" => (25, 3e-3),
        _ => (15, 3e-3),
    };
    let training = training::at_o2(case, &mut model, steps, rate)?;
    let share = 100.0 * training.share_in_fp8;
    // Convolutions stay in f32.
    let is_convolutional = ["depth_anything_v2", "resnet", "segformer"].contains(&name);
    ensure!(is_convolutional || share > 70.0, "only {share:.0}% of the values are in FP8");
    Ok(format!("{row} {share:.0}% | {:.2} to {:.2} |", case.loss, training.last_loss))
}

/// Every second case from `first`, so that two threads share the work.
fn check_half(first: usize) -> Result<()> {
    let mut failures = Vec::new();
    for (name, case) in fixture::cases()?.iter().skip(first).step_by(2) {
        match check(name, case) {
            Ok(row) => println!("{row}"),
            Err(error) => failures.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn all_even_cases_match_pytorch_and_train() -> Result<()> {
    check_half(0)
}

#[test]
fn all_odd_cases_match_pytorch_and_train() -> Result<()> {
    check_half(1)
}

#[test]
fn the_command_vouches_for_just_these_models() -> Result<()> {
    let printed = std::fs::read_to_string("vendor.txt")?;
    let section = printed.split("\n\n").find(|section| section.starts_with("Known to train"));
    let (_, list) = section.and_then(|section| section.split_once('\n')).context("no list")?;
    let cases = fixture::cases()?;
    let compared: BTreeSet<_> =
        cases.keys().map(|name| module_of(name)).filter(|module| *module != PART).collect();
    assert_eq!(list.split_whitespace().collect::<BTreeSet<_>>(), compared);
    Ok(())
}
