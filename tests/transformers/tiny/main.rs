//! Tiny models of candle-transformers against PyTorch, whose figures are in a fixture.
//! `tests/transformers/run.sh` builds this in a project of its own, made with `msamp-vendor`.

mod batches;
mod compare;
mod controls;
mod decoders;
mod fixture;
mod methods;
mod models;
mod positions;
mod training;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use fixture::Case;
use models::{Model, module_of};

/// Returns a row of the table in docs/stock-models.md.
fn check(name: &str, case: &Case) -> Result<String> {
    let mut model = Model::of(name, case)?;
    let errors = compare::with_pytorch(case, &mut model)?;
    let (steps, rate) = match module_of(name) {
        // It has no tiny form.
        "resnet" => (1, 6e-5),
        // Its head divides by the root of the width.
        "t5" => (15, 1e-2),
        _ => (15, 3e-3),
    };
    let training = training::at_o2(case, &mut model, steps, rate)?;
    let share = 100.0 * training.share_in_fp8;
    // Convolutions stay in f32.
    ensure!(name == "resnet" || share > 70.0, "only {share:.0}% of the values are in FP8");
    Ok(format!(
        "| `{name}` | {:.0e} | {:.0e} | {share:.0}% | {:.2} to {:.2} |",
        errors.loss, errors.gradient, case.loss, training.last_loss
    ))
}

#[test]
fn every_case_matches_pytorch_and_trains() -> Result<()> {
    let mut failures = Vec::new();
    for (name, case) in fixture::cases()? {
        match check(&name, &case) {
            Ok(row) => println!("{row}"),
            Err(error) => failures.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn the_command_vouches_for_just_these_models() -> Result<()> {
    let printed = std::fs::read_to_string("vendor.txt")?;
    let section = printed.split("\n\n").find(|section| section.starts_with("Known to train"));
    let (_, list) = section.and_then(|section| section.split_once('\n')).context("no list")?;
    let cases = fixture::cases()?;
    let compared: BTreeSet<_> = cases.keys().map(|name| module_of(name)).collect();
    assert_eq!(list.split_whitespace().collect::<BTreeSet<_>>(), compared);
    Ok(())
}
