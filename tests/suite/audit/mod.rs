//! `nn`, and candle's own backward rules, against PyTorch. `scripts/pytorch_audit.py` has the cases.

mod candle;
mod ours;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::support::*;

type Op = fn(&[Tensor]) -> candle_core::Result<Tensor>;

#[derive(Deserialize)]
struct Reference {
    pools: BTreeMap<String, Vec<f64>>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    operands: Vec<(String, Vec<usize>)>,
    dy: String,
    shape: Vec<usize>,
    /// Samples of the output, and of each operand's gradient.
    results: Vec<Vec<f64>>,
}

/// The script's `index`.
fn index(dims: &[usize], step: usize, limit: usize) -> candle_core::Result<Tensor> {
    let len = dims.iter().product();
    Tensor::from_iter((0..len).map(|at| (at * step % limit) as u32), CPU)?.reshape(dims)
}

impl Reference {
    fn load() -> Result<Self> {
        Ok(serde_json::from_str(include_str!("../../data/pytorch-audit.json"))?)
    }

    fn fill(&self, pool: &str, dims: &[usize], position: usize) -> Result<Tensor> {
        let values = self.pools[pool].iter().copied().cycle().skip(17 * position);
        Ok(Tensor::from_iter(values.take(dims.iter().product()), CPU)?.reshape(dims)?)
    }

    /// The output and the gradients. With `uses` of 2, each operand also serves a second call.
    fn results(&self, case: &Case, op: Op, dtype: DType, uses: usize) -> Result<Vec<Tensor>> {
        let mut inputs = Vec::new();
        for (position, (pool, dims)) in case.operands.iter().enumerate() {
            let values = self.fill(pool, dims, position)?.to_dtype(dtype)?;
            inputs.push(Var::from_tensor(&values)?.into_inner());
        }
        let outputs = (0..uses).map(|_| op(&inputs)).collect::<Result<Vec<_>, _>>()?;
        anyhow::ensure!(outputs[0].dims() == case.shape, "the shape is {:?}", outputs[0].dims());
        anyhow::ensure!(outputs[0].dtype() == dtype, "the dtype is {:?}", outputs[0].dtype());
        let dy = (self.fill(&case.dy, &case.shape, 7)? / uses as f64)?;
        let loss =
            Tensor::stack(&outputs, 0)?.to_dtype(DType::F64)?.broadcast_mul(&dy)?.sum_all()?;
        let grads = msamp::backward(&loss)?;
        let mut results = vec![outputs[0].clone()];
        for input in &inputs {
            results
                .push(grads.get(input).map_or_else(|| input.zeros_like(), |own| Ok(own.clone()))?);
        }
        Ok(results)
    }

    /// How `op` first departs from PyTorch in `dtype`.
    fn check(&self, case: &Case, op: Op, dtype: DType) -> Result<()> {
        let (tolerance, smallest, largest) = match dtype {
            DType::F64 => (2e-6, 1e-15, f64::MAX),
            DType::F32 => (3e-4, 1e-15, f32::MAX.into()),
            DType::F16 => (4e-3, 2e-7, 65504.0),
            _ => (3e-2, 1e-15, f32::MAX.into()),
        };
        // Large results of an elementwise op excuse no error in the small ones.
        let is_elementwise = case.shape.len() == 1 && case.operands[0].1 == case.shape;
        for uses in [1, 2] {
            let results = self.results(case, op, dtype, uses)?;
            for (which, (found, expected)) in results.iter().zip(&case.results).enumerate() {
                let step = if found.elem_count() <= 40 { 1 } else { (found.elem_count() / 40) | 1 };
                let found: Vec<_> = values(found).into_iter().step_by(step).collect();
                assert_eq!(found.len(), expected.len());
                let mean = expected.iter().map(|x| x.abs()).sum::<f64>() / expected.len() as f64;
                let typical = if is_elementwise { mean.min(0.1) } else { mean };
                for (&found, &expected) in found.iter().zip(expected) {
                    let is_near = (found - expected).abs()
                        <= tolerance * (expected.abs() + typical) + smallest;
                    let overflows = expected.abs() > largest && found == expected * f64::INFINITY;
                    anyhow::ensure!(
                        is_near || overflows,
                        "result {which} of {uses} use(s) has {found:e} for {expected:e}"
                    );
                }
            }
        }
        Ok(())
    }

    /// For each case that `find` has ops for, the dtypes in which one is wrong, and how.
    fn faults(&self, find: fn(&str) -> Vec<Op>) -> BTreeMap<&str, Vec<(DType, String)>> {
        let mut faults: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for case in &self.cases {
            for op in find(op_of(&case.name)) {
                for dtype in [DType::F64, DType::F32, DType::BF16, DType::F16] {
                    if dtype == DType::F16 && case.name.ends_with("huge") {
                        continue;
                    }
                    if let Err(fault) = self.check(case, op, dtype) {
                        let first_line =
                            fault.to_string().lines().next().unwrap_or_default().to_owned();
                        faults.entry(&case.name).or_default().push((dtype, first_line));
                    }
                }
            }
        }
        faults
    }
}

fn op_of(case_name: &str) -> &str {
    case_name.split(' ').next().unwrap()
}

#[test]
fn everything_in_nn_has_pytorchs_values_and_gradients() -> Result<()> {
    let reference = Reference::load()?;
    let unchecked = |case: &&Case| {
        ours::ops(op_of(&case.name)).is_empty() && candle::ops(op_of(&case.name)).is_empty()
    };
    assert_eq!(reference.cases.iter().find(unchecked).map(|case| &case.name), None);
    let faults = reference.faults(ours::ops);
    faults.iter().for_each(|fault| println!("{fault:?}"));
    assert!(faults.is_empty());
    Ok(())
}

/// This fails when a release of candle mends or breaks a rule. Then correct the docs' table too.
#[test]
fn candles_own_rules_are_wrong_just_where_the_docs_say() -> Result<()> {
    let reference = Reference::load()?;
    let faults = reference.faults(candle::ops);
    faults.iter().for_each(|fault| println!("{fault:?}"));
    let (mut wrong, mut wrong_in_16_bits) = (BTreeSet::new(), BTreeSet::new());
    for (name, faults) in &faults {
        let is_wide = faults.iter().any(|(dtype, _)| dtype.size_in_bytes() > 2);
        if is_wide { &mut wrong } else { &mut wrong_in_16_bits }.insert(op_of(name));
    }
    assert_eq!(wrong, candle::WRONG.split_whitespace().collect());
    assert_eq!(&wrong_in_16_bits - &wrong, candle::WRONG_IN_16_BITS.split_whitespace().collect());
    Ok(())
}
