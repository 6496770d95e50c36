//! Checking a model's gradients against finite differences.

mod differences;
mod report;
mod variable;

use std::collections::{BTreeMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;
use differences::{Differences, GROUP, Verdict};
pub use report::GradientReport;
use variable::{Direction, Restorer, Variable, epsilon, norm, values_of, write};

use crate::autograd::backward::{self, Reader};
use crate::autograd::frozen;
use crate::autograd::modes::{self, GENERATOR, Modes};
use crate::backend::tensors;
use crate::error::{Error, Result};
use crate::fp8::NoiseKey;
use crate::fp8::OptLevel;
use crate::optim::{AnyAdam, ParamsFusedAdam};
use crate::param::{Role, Slot, placeholder};
use crate::sync::lock;

const DIRECTIONS: [Direction; 3] =
    [Direction::Gradient, Direction::Random(0), Direction::Random(1)];

/// Compares the gradient of each variable with finite differences of `loss`, along the gradient and
/// along two seeded random directions.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use msamp::nn::{self, Module};
/// # let varmap = nn::VarMap::new();
/// # let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
/// # let conv = nn::conv2d(1, 2, 3, Default::default(), vb)?;
/// # let x = Tensor::arange(0f32, 36.0, &Device::Cpu)?.sin()?.reshape((1, 1, 6, 6))?;
/// let loss = || nn::ops::max_pool2d(&conv.forward(&x)?, 2, 2)?.sum_all();
/// msamp::check_gradients(&varmap, loss)?.assert_passed();
///
/// let with_candles_pool = || conv.forward(&x)?.max_pool2d(2)?.sum_all();
/// assert_eq!(msamp::check_gradients(&varmap, with_candles_pool)?.wrong, ["bias", "weight"]);
/// # Ok::<(), msamp::Error>(())
/// ```
///
/// `loss` runs about once for each variable if all is well, and some thirty times for each that is
/// not, so give it one small batch. It gets the same dropout masks each time.
///
/// - Every variable, batch norm's statistics and the dropout generator end as they began, to the bit.
/// - It works before and after [`initialize`](crate::initialize): converted layers multiply in full
///   precision meanwhile. Frozen variables, integers and what the forward itself writes are passed over.
/// - A variable of all zeros gets small values meanwhile. Otherwise it would hide the others behind
///   it, as LoRA's B does A, or sit on a ReLU's kink.
///
/// # Errors
/// Those of `loss` and its backward. It must give one finite value, the same each time.
pub fn check_gradients(
    varmap: &VarMap,
    mut loss: impl FnMut() -> candle_core::Result<Tensor>,
) -> Result<GradientReport> {
    let (mut trained, known_statistics) = variables_of(varmap)?;
    let _zeros = move_off_zero(&trained)?;
    let generator = GENERATOR.get();
    let checking = Modes { checking: true, ..Modes::default() };
    let mut run = || modes::isolated(checking, generator, &mut loss);

    // Whatever the forward itself writes is a statistic, be it in a layer of ours or not.
    let mut statistics = known_statistics.iter().map(Restorer::new).collect::<Result<Vec<_>>>()?;
    let before = trained.values().map(Restorer::new).collect::<Result<Vec<_>>>()?;
    let first = run()?;
    for (name, before) in trained.keys().cloned().collect::<Vec<_>>().iter().zip(before) {
        if before.has_changed()? {
            trained.remove(name);
            statistics.push(before);
        }
    }
    let (centre, loss_dtype) = (value_of(&first)?, first.dtype());
    if !centre.is_finite() {
        return Err(Error::not_finite("the loss"));
    }
    let variables = with_gradients(trained, backward::run(&first, Reader::Unaudited)?)?;
    drop(first);

    let mut measure = || {
        statistics.iter().try_for_each(Restorer::restore)?;
        value_of(&run()?)
    };
    let (again, noise) = (measure()?, (epsilon(loss_dtype) * centre.abs()).max(f64::MIN_POSITIVE));
    if again.is_nan() || (again - centre).abs() > 16.0 * noise {
        return Err(Error::UnrepeatableLoss { first: centre, second: again });
    }
    judge(&variables, Differences { loss: &mut measure, centre, noise })
}

/// A master stands for the dtype that its layer was built with.
fn model_dtype(var: &Var) -> DType {
    Slot::find(var).map_or(var.dtype(), |slot| slot.dtype)
}

fn value_of(loss: &Tensor) -> Result<f64> {
    if loss.elem_count() != 1 || tensors::encoding(loss.dtype()).is_err() {
        return Err(Error::invalid("the loss", format!("{loss:?}"), "a single float"));
    }
    Ok(values_of(loss)?[0])
}

/// The variables to check, each under the first of its names, and batch norm's statistics.
fn variables_of(varmap: &VarMap) -> Result<(BTreeMap<String, Var>, Vec<Var>)> {
    let all: BTreeMap<_, _> = lock(varmap.data()).clone().into_iter().collect();
    let (mut trained, mut statistics, mut seen) = (BTreeMap::new(), Vec::new(), HashSet::new());
    for (name, var) in all {
        placeholder::refuse(&name, &var)?;
        if tensors::encoding(var.dtype()).is_err()
            || var.elem_count() == 0
            || !seen.insert(var.id())
        {
            continue;
        }
        match Slot::find(&var) {
            Some(slot) if slot.has(Role::Statistic) => statistics.push(var),
            _ if frozen::is_frozen(Slot::id_of(&var)) => {}
            _ => drop(trained.insert(name, var)),
        }
    }
    if trained.is_empty() {
        return Err(Error::NothingToTrain);
    }
    Ok((trained, statistics))
}

fn move_off_zero(variables: &BTreeMap<String, Var>) -> Result<Vec<Restorer>> {
    const DEVIATION: f64 = 0.02;
    let mut restorers = Vec::new();
    for (name, var) in variables {
        if values_of(var)?.into_iter().all(|value| value == 0.0) {
            restorers.push(Restorer::new(var)?);
            let key = NoiseKey::new(1).named(name);
            write(var, (0..var.elem_count() as u64).map(|at| DEVIATION * key.child(at).normal()))?;
        }
    }
    Ok(restorers)
}

fn with_gradients(variables: BTreeMap<String, Var>, grads: GradStore) -> Result<Vec<Variable>> {
    // An optimizer knows how to find FP8 and sparse gradients. This one never steps.
    let vars = variables.values().cloned().collect();
    let reader = AnyAdam::build(vars, ParamsFusedAdam::default(), OptLevel::O0)?;
    let all = reader.gather(&grads)?;
    let variable = |(name, var): (String, Var)| {
        let position =
            reader.position_of(&var).ok_or(Error::StaleVariable { name: name.clone() })?;
        let terms = &all[position];
        let is_coarse = matches!(model_dtype(&var), DType::F16 | DType::BF16);
        let gradient = reader.densified(position, terms)?;
        let gradient_norm =
            norm(&gradient.as_ref().map(values_of).transpose()?.unwrap_or_default());
        Ok(Variable {
            name,
            weight_norm: norm(&values_of(&var)?),
            var,
            gradient,
            is_coarse,
            gradient_norm,
        })
    };
    variables.into_iter().map(variable).collect()
}

fn judge(variables: &[Variable], mut differences: Differences) -> Result<GradientReport> {
    let (finite, not_finite): (Vec<_>, Vec<_>) =
        variables.iter().partition(|own| own.gradient_norm.is_finite());
    let (present, absent): (Vec<_>, Vec<_>) =
        finite.into_iter().partition(|own| own.gradient_norm > 0.0);
    let mut verdicts: BTreeMap<_, _> =
        not_finite.iter().map(|own| (&own.name, Verdict::Wrong)).collect();

    // Variables from all over the model stir all its roundings.
    let spread: Vec<_> =
        present.iter().copied().step_by(present.len().div_ceil(GROUP).max(1)).collect();
    let dtypes = present.iter().map(|own| model_dtype(&own.var));
    if let Some(coarsest) = dtypes.map(epsilon).reduce(f64::max) {
        differences.measure_noise(&spread, coarsest)?;
    }
    verdicts.extend(absent.iter().map(|own| &own.name).zip(differences.judge_absent(&absent)?));
    for direction in DIRECTIONS {
        let is_open = |own: &&Variable| {
            verdicts.get(&own.name).is_none_or(|&so_far| so_far <= Verdict::Right)
        };
        let open: Vec<_> = present.iter().copied().filter(is_open).collect();
        for (variable, verdict) in open.iter().zip(differences.judge_all(&open, direction)?) {
            let gravest = verdicts.entry(&variable.name).or_insert(verdict);
            *gravest = verdict.max(*gravest);
        }
    }

    let mut report = GradientReport::default();
    for (name, verdict) in verdicts {
        let list = match verdict {
            Verdict::Right => &mut report.right,
            Verdict::Wrong => &mut report.wrong,
            Verdict::Cut => &mut report.cut,
            Verdict::NoEffect => &mut report.no_effect,
            Verdict::Unresolved => &mut report.unresolved,
        };
        list.push(name.clone());
    }
    Ok(report)
}
