//! What training loops need with no edit to the model. scripts/pytorch_loops.py made the references.

mod adapters;
mod average;
mod custom_rule;
mod freezing;
mod pretrained;
mod whole_modules;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use msamp::Pretrained;

use crate::support::*;

fn data() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/loops")
}

fn tensors_in(path: impl AsRef<Path>) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(path, CPU).unwrap()
}

/// PyTorch's model, before any step.
struct Reference {
    model: Mlp,
    varmap: VarMap,
    results: HashMap<String, Tensor>,
}

impl Reference {
    fn new() -> Result<Self> {
        let varmap = VarMap::new();
        let model = Mlp::new(Self::files(&varmap)?.variables(DType::F32, CPU))?;
        Ok(Self { model, varmap, results: tensors_in(data().join("reference.safetensors")) })
    }

    fn files(varmap: &VarMap) -> Result<Pretrained> {
        Ok(Pretrained::open(&[data().join("model.safetensors")], varmap)?)
    }

    fn output(&self) -> Result<Tensor> {
        Ok(self.model.forward(&self.results["x"])?)
    }

    fn loss(&self) -> Result<Tensor> {
        Ok(nn::loss::mse(&self.output()?, &self.results["x"].narrow(1, 0, 8)?.tanh()?)?)
    }

    /// The largest error of a variable's change since the start, against PyTorch's in `run`.
    fn error(&self, run: &str) -> f64 {
        let error = |(name, start): (String, Tensor)| {
            let change =
                |end: &Tensor| values(&(end.to_dtype(DType::F32).unwrap() - &start).unwrap());
            distance(
                &change(&entry(&self.varmap, &name)),
                &change(&self.results[&format!("{run}/{name}")]),
            )
        };
        tensors_in(data().join("model.safetensors")).into_iter().map(error).fold(0.0, f64::max)
    }
}

fn layer(prefix: &'static str) -> impl Fn(&str) -> bool {
    move |name| name.starts_with(prefix)
}

fn gradual_optimizer(varmap: &VarMap, level: OptLevel) -> Result<AnyAdam> {
    let mut optimizer =
        optimizer_at(varmap, level, ParamsFusedAdam { weight_decay: 0.5, ..rate(0.01) })?;
    optimizer.set_group(ParamGroup::matching(layer("a.")).lr_ratio(0.25))?;
    optimizer.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
    optimizer.set_group(ParamGroup::matching(layer("b.")).lr_ratio(0.5))?;
    optimizer.configure(|options| {
        (options.average_decay, options.strict, options.global_step) = (Some(0.8), true, true)
    })?;
    optimizer.freeze(layer("a."))?;
    Ok(optimizer)
}

/// Some steps of the script's `gradual`.
fn gradual(run: &Reference, optimizer: &mut AnyAdam, steps: std::ops::Range<u64>) -> Result<()> {
    for step in steps {
        match step {
            4 => optimizer.unfreeze(layer("a."))?,
            6 => optimizer.set_group(ParamGroup::matching(layer("b.")).lr_ratio(2.0))?,
            9 => optimizer.freeze(layer("c."))?,
            _ => {}
        }
        optimizer.backward_step(&run.loss()?)?;
    }
    Ok(())
}

#[test]
fn groups_freezing_and_the_average_follow_pytorch() -> Result<()> {
    for (level, tolerance) in [(OptLevel::O0, 1e-4), (OptLevel::O2, 0.3)] {
        let run = Reference::new()?;
        let mut optimizer = gradual_optimizer(&run.varmap, level)?;
        gradual(&run, &mut optimizer, 0..12)?;
        let errors = [run.error("trained"), optimizer.with_average(|| run.error("average"))?];
        assert!(errors.iter().all(|&error| error < tolerance), "{errors:?} at {level}");
        assert!(run.error("average") > 0.5, "the comparison cannot tell the two apart");
    }
    Ok(())
}

#[test]
fn a_checkpoint_resumes_them_to_the_bit() -> Result<()> {
    let (folder, whole) = (tempfile::tempdir()?, Reference::new()?);
    let mut optimizer = gradual_optimizer(&whole.varmap, OptLevel::O2)?;
    gradual(&whole, &mut optimizer, 0..12)?;
    for stop in [0, 2, 7, 10] {
        let (first, second, path) =
            (Reference::new()?, Reference::new()?, folder.path().join("run"));
        let mut stopped = gradual_optimizer(&first.varmap, OptLevel::O2)?;
        gradual(&first, &mut stopped, 0..stop)?;
        stopped.save_checkpoint(&path)?;
        let mut resumed = optimizer_at(&second.varmap, OptLevel::O2, rate(1.0))?;
        resumed.load_checkpoint(&path)?;
        gradual(&second, &mut resumed, stop..12)?;
        assert!(state_bytes(&resumed)? == state_bytes(&optimizer)?, "stopped at {stop}");
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_format_4_opens_whole() -> Result<()> {
    let (run, path) = (Reference::new()?, data().join("../checkpoint-v4.safetensors"));
    let mut optimizer = optimizer_at(&run.varmap, OptLevel::O0, rate(1.0))?;
    optimizer.load_checkpoint(path)?;
    assert_eq!(optimizer.frozen_names(), ["c.bias", "c.weight"]);
    gradual(&run, &mut optimizer, 10..12)?;
    assert!(run.error("trained") < 1e-4 && optimizer.with_average(|| run.error("average"))? < 1e-4);
    Ok(())
}

#[test]
fn groups_can_be_cleared_and_a_bad_one_changes_nothing() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
    let plain = state_bytes(&optimizer)?;
    assert_fails!(
        optimizer.set_group(ParamGroup::matching(|_| false).lr_ratio(2.0)),
        Error::NoMatch { .. }
    );
    assert_fails!(
        optimizer.set_group(ParamGroup::matching(|_| true).lr_ratio(-1.0)),
        Error::InvalidArgument { .. }
    );
    assert!(state_bytes(&optimizer)? == plain);
    optimizer.set_group(ParamGroup::no_decay_on_norms_and_biases())?;
    assert!(state_bytes(&optimizer)? != plain);
    optimizer.clear_groups();
    assert!(state_bytes(&optimizer)? == plain);
    Ok(())
}
