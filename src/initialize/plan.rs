//! Decides what happens to each variable, so that every error comes before the first change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, TensorId, Var};
use candle_nn::VarMap;

use super::config::{Config, Filter};
use super::{LeftReason, Report};
use crate::error::{Error, Result, list, warn};
use crate::kernels::cuda::Gemm;
use crate::kernels::gemm::Engine;
use crate::optim::AnyAdam;
use crate::optim::stream::Stream;
use crate::param::{Fp8Mode, Role, Slot, lock, placeholder};
use crate::{context, file, host};

struct Decision {
    name: String,
    id: TensorId,
    slot: Option<Arc<Slot>>,
    excluded: bool,
    frozen: bool,
    /// For a Linear layer: `Ok` if it is converted.
    conversion: Option<Result<(), LeftReason>>,
}

pub(super) struct Plan {
    decisions: Vec<Decision>,
    warnings: Vec<String>,
    gemm: &'static str,
}

fn passes(filters: &[Filter], names: &[&str]) -> bool {
    filters.iter().any(|filter| names.iter().any(|name| filter(name)))
}

impl Plan {
    pub fn new(varmap: &VarMap, engine: &AnyAdam, config: &Config) -> Result<Self> {
        let owned: HashSet<_> =
            engine.parameters.iter().map(|parameter| parameter.var.id()).collect();
        let variables: BTreeMap<_, _> = lock(varmap.data()).clone().into_iter().collect();
        let mut aliases: HashMap<TensorId, Vec<&str>> = HashMap::new();
        variables.iter().for_each(|(name, var)| aliases.entry(var.id()).or_default().push(name));
        let (mut decisions, mut bare) = (Vec::new(), Vec::new());
        for (name, var) in &variables {
            let Some(names) = aliases.remove(&var.id()) else { continue };
            let decision = Decision::new(&names, var, owned.contains(&var.id()), config)?;
            if decision.slot.is_none()
                && var.rank() == 2
                && owned.contains(&var.id())
                && !decision.excluded
                && !decision.frozen
            {
                bare.push(name.clone());
            }
            decisions.push(decision);
        }
        let out_of_range = decisions.iter().filter(
            |decision| matches!(decision.conversion, Some(Err(reason)) if reason.is_range()),
        );
        let out_of_range: Vec<_> = out_of_range.map(|decision| decision.name.clone()).collect();
        let converts = decisions.iter().any(|decision| decision.conversion == Some(Ok(())));
        if !config.allow_no_layers && !converts && out_of_range.is_empty() {
            return Err(Error::NoLinearLayers);
        }
        let mut warnings = Vec::new();
        if !out_of_range.is_empty() {
            warnings.push(format!(
                "an F16 master cannot hold {}, left in full precision: to convert such layers, set \
                 `Config::f32_master`",
                list(&out_of_range)
            ));
        }
        for (kind, filters) in [("exclude", &config.excluded), ("freeze", &config.frozen)] {
            let idle = filters.iter().filter(|filter| !variables.keys().any(|name| filter(name)));
            warnings
                .extend(idle.map(|_| format!("a filter given to `{kind}` matches no variable")));
        }
        if !bare.is_empty() && !config.allow_no_layers {
            warnings.push(format!(
                "no msamp::nn layer holds the matrices {}, so they multiply in full precision. If they \
                 are Linear weights, build them with `msamp::nn`; if not, `exclude` them",
                list(&bare)
            ));
        }
        let converted = decisions.iter().find(|decision| decision.conversion == Some(Ok(())));
        let gemm = match converted.and_then(|decision| decision.slot.as_ref()) {
            _ if context::second_order() => "candle's, for second derivatives",
            Some(slot) if slot.device.is_cuda() => {
                Gemm::on(&slot.device, config.exact_gemm)?.name()
            }
            _ if config.exact_gemm => Engine::exact(engine.isa).name(),
            _ => Engine::for_fp8(engine.isa).name(),
        };
        Ok(Self { decisions, warnings, gemm })
    }

    pub fn carry_out(
        self,
        varmap: &VarMap,
        engine: &mut AnyAdam,
        config: &Config,
    ) -> Result<Report> {
        let mode = Fp8Mode { isa: engine.isa, exact: config.exact_gemm };
        let by_id: HashMap<_, _> =
            self.decisions.iter().map(|decision| (decision.id, decision)).collect();
        engine.parameters.retain(|parameter| {
            by_id.get(&parameter.var.id()).is_none_or(|decision| !decision.frozen)
        });
        // One layer at a time, so that each F32 weight is freed before the next master is made.
        for parameter in &mut engine.parameters {
            let Some(decision) = by_id.get(&parameter.var.id()) else { continue };
            parameter.precise = decision.excluded;
            if let (Some(Ok(())), Some(slot), false) =
                (decision.conversion, &decision.slot, config.f32_master)
            {
                parameter.var = to_master(&parameter.var)?;
                parameter.stream = Stream::next(slot.id, &parameter.var)?;
                slot.replace_weight(&parameter.var);
                let mut entries = lock(varmap.data());
                entries
                    .values_mut()
                    .filter(|var| var.id() == decision.id)
                    .for_each(|var| *var = parameter.var.clone());
            }
        }
        let mut report = Report {
            level: config.level,
            gemm: self.gemm,
            warnings: self.warnings,
            ..Report::default()
        };
        for Decision { name, slot, frozen, conversion, .. } in self.decisions {
            if let Some(slot) = &slot {
                let mut state = slot.state();
                state.frozen |= frozen;
                state.fp8 = state.fp8.or((conversion == Some(Ok(()))).then_some(mode));
                state.name = Some(name.clone());
            }
            report.frozen.extend(frozen.then(|| name.clone()));
            match conversion {
                Some(Ok(())) => report.converted.push(name),
                Some(Err(reason)) => report.left.push((name, reason)),
                None => {}
            }
        }
        engine.reindex();
        report.count_bytes(varmap, engine);
        report.warnings.iter().for_each(warn);
        Ok(report)
    }
}

fn to_master(var: &Var) -> Result<Var> {
    if var.dtype() == DType::F16 {
        return Ok(var.clone());
    }
    if !var.device().is_cpu() {
        return Ok(Var::from_tensor(&host::converted(
            &host::converted(var, DType::F32)?,
            DType::F16,
        )?)?);
    }
    let values = host::with_f32([var], |[values]| host::narrowed(values, DType::F16))?;
    Ok(Var::from_tensor(&host::untracked(values, var.dims()))?)
}

impl Decision {
    /// A variable goes by the first of its `names`, and a filter may match any.
    fn new(names: &[&str], var: &Var, owned: bool, config: &Config) -> Result<Self> {
        let (name, excluded, frozen) =
            (names[0], passes(&config.excluded, names), passes(&config.frozen, names));
        placeholder::refuse(name, var)?;
        let slot = Slot::find(var);
        let conversion = match &slot {
            Some(slot) if slot.fp8().is_some() && (owned || frozen) => {
                return Err(Error::AlreadyInitialized { name: name.to_owned() });
            }
            Some(slot) if slot.has(Role::Linear) && var.rank() == 2 && var.dtype().is_float() => {
                Some(match () {
                    () if slot.has(Role::Table) => Err(LeftReason::TiedToEmbedding),
                    () if excluded => Err(LeftReason::Excluded),
                    () if !owned && !frozen => Err(LeftReason::NotInOptimizer),
                    () if !host::has_kernels(var.device()) => {
                        return Err(host::unsupported_device(name, var.device()));
                    }
                    () if frozen || config.f32_master => Ok(()),
                    () if !file::fits(var, DType::F16)? => Err(LeftReason::TooLargeForF16),
                    () if file::vanishes_in_f16(var)? => Err(LeftReason::TooSmallForF16),
                    () => Ok(()),
                })
            }
            _ => None,
        };
        Ok(Self { name: name.to_owned(), id: var.id(), slot, excluded, frozen, conversion })
    }
}
