//! Programs as a candle user writes them, with no option set. Each gives f32's result or a typed error.

mod additions;
mod cut_graphs;
mod hand_loops;
mod old_variables;
mod precision;
mod right_programs;
mod settings;
mod wrong_methods;

use crate::support::*;

type Fallible<T> = candle_core::Result<T>;

/// The variables in the order of their names.
fn sorted_vars(varmap: &VarMap) -> Vec<Var> {
    snapshot(varmap).keys().map(|name| entry(varmap, name)).collect()
}

/// At O2, from candle's own AdamW.
fn start(varmap: &VarMap, lr: f64) -> Result<LbAdamW> {
    Ok(initialize(varmap, nn::AdamW::new_lr(varmap.all_vars(), lr)?, OptLevel::O2)?.1)
}

fn norm_by_hand(vars: &[Var], grads: &GradStore) -> Fallible<f64> {
    let mut sum = 0.0;
    for gradient in vars.iter().filter_map(|var| grads.get(var)) {
        sum += gradient.to_dtype(DType::F32)?.sqr()?.sum_all()?.to_scalar::<f32>()?;
    }
    Ok(f64::from(sum).sqrt())
}

fn scale_by_hand(vars: &[Var], grads: &mut GradStore, factor: f64) -> Fallible<()> {
    for var in vars {
        if let Some(gradient) = grads.get(var) {
            grads.insert(var, (gradient * factor)?);
        }
    }
    Ok(())
}

fn add_by_hand(vars: &[Var], total: &mut GradStore, other: &GradStore) -> Fallible<()> {
    for var in vars {
        match (total.get(var), other.get(var)) {
            (Some(sum), Some(gradient)) => total.insert(var, (sum + gradient)?.detach()),
            (None, Some(gradient)) => total.insert(var, gradient.clone()),
            _ => None,
        };
    }
    Ok(())
}

/// What a step with `grads` would apply, as one vector.
fn applied(optimizer: &AnyAdam, grads: &GradStore) -> Result<Vec<f64>> {
    let mut all = Vec::new();
    for name in optimizer.variable_names() {
        all.extend(optimizer.gradient(name, grads)?.iter().flat_map(values));
    }
    Ok(all)
}

fn times(vector: &[f64], factor: f64) -> Vec<f64> {
    vector.iter().map(|value| value * factor).collect()
}

/// The first error in at most `count` calls, and the number of calls before it.
fn first_error(count: u64, mut step: impl FnMut(u64) -> Fallible<()>) -> Option<(u64, Error)> {
    (0..count).find_map(|index| Some((index, step(index).err()?.into())))
}
