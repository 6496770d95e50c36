//! Makes the adapters of a plan, and then attaches them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Tensor, TensorId, Var};
use candle_nn::{Init, VarMap};

use super::plan::{LowRankPlan, Plan, TokensPlan};
use super::{Lora, peft};
use crate::autograd::attached;
use crate::autograd::frozen::Hold;
use crate::backend::{HOST, tensors};
use crate::error::Result;
use crate::nn::adapter::{AdaptedModel, Adapter, Change, LowRank, Substitute, Tokens};
use crate::nn::{self, Linear};
use crate::param::{Adapts, Role, Runs, Slot, assign};
use crate::sync::lock;
use crate::weights::{Base, Part, Site};

/// Adapters that the model does not know yet.
pub(super) struct Built<'a> {
    lora: &'a Lora,
    variables: VarMap,
    changes: Vec<(&'a [Site], Change)>,
    substitutes: Vec<(TensorId, Arc<Substitute<Tensor>>)>,
    /// The model's own variables that train.
    in_place: HashSet<TensorId>,
    bare_variable: Option<String>,
    /// Saved values for the model's own tensors.
    writes: Vec<(&'a Site, Tensor)>,
    /// The frozen weights that the saved adapters replace.
    pub replaced_bases: Vec<(Site, String)>,
}

fn on_device_of(part: &Part, values: &Tensor, dtype: DType) -> Result<Tensor> {
    tensors::own_copy(&tensors::converted(values, dtype)?.to_device(&part.device)?)
}

impl<'a> Built<'a> {
    pub fn new(lora: &'a Lora, plan: &'a Plan) -> Result<Self> {
        let mut built = Self {
            lora,
            variables: VarMap::new(),
            changes: Vec::new(),
            substitutes: Vec::new(),
            in_place: HashSet::new(),
            bare_variable: None,
            writes: Vec::new(),
            replaced_bases: Vec::new(),
        };
        plan.tokens.iter().try_for_each(|tokens| built.add_tokens(tokens))?;
        plan.low_ranks.iter().try_for_each(|low_rank| built.add_low_rank(low_rank))?;
        plan.whole.iter().try_for_each(|sites| built.add_whole(sites, plan.has_tied_head))?;
        plan.statistics.iter().try_for_each(|site| built.add_statistic(site))?;
        plan.saved_bases.iter().try_for_each(|(site, key)| built.add_saved_base(site, key))?;
        Ok(built)
    }

    fn saved(&self, key: &str) -> Result<Option<Tensor>> {
        let file = self.lora.saved.as_ref().filter(|file| file.info(key).is_ok());
        file.map(|file| file.stored(key)).transpose()
    }

    /// A new variable beside `part`, with its saved values or else those of `start`.
    fn variable(
        &self,
        key: String,
        part: &Part,
        dtype: DType,
        start: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let values = self.saved(&key)?.map_or_else(start, Ok)?;
        let var = Var::from_tensor(&on_device_of(part, &values, dtype)?)?;
        lock(self.variables.data()).insert(key, var.clone());
        Ok(var.into_inner())
    }

    /// As in PEFT, one half starts at zero, so that the model starts out unchanged.
    fn add_low_rank(&mut self, plan: &'a LowRankPlan) -> Result<()> {
        let (site, part, is_on_table) = (&plan.site, plan.site.part(), plan.site.is(Role::Table));
        let ([down_key, up_key, magnitude_key], [down_dims, up_dims, _]) =
            (peft::low_rank_keys(site), plan.shapes());
        let bound = 1.0 / (down_dims[1].max(1) as f64).sqrt();
        let [down_start, up_start] = if is_on_table {
            [Init::Const(0.0), Init::Randn { mean: 0.0, stdev: 1.0 }]
        } else {
            [Init::Uniform { lo: -bound, up: bound }, Init::Const(0.0)]
        };
        let rank = plan.rank as f64;
        let scale = plan.alpha / if self.lora.is_rank_stabilised { rank.sqrt() } else { rank };
        let seeded =
            nn::seeded_var_builder(&VarMap::new(), self.lora.seed.unwrap_or(0), part.dtype, &HOST);
        let half = |key: String, dims, init| -> Result<Linear> {
            let start = || Ok(seeded.get_with_hints(dims, &key, init)?);
            let layer = Linear::new(self.variable(key.clone(), part, part.dtype, start)?, None);
            mark(&layer.slot, site, format!("alpha / rank = {scale}"));
            Ok(layer)
        };
        let (down, up) = (half(down_key, down_dims, down_start)?, half(up_key, up_dims, up_start)?);
        let lengths = || LowRank::lengths(&part.base_value()?, is_on_table);
        let magnitude = self
            .lora
            .is_dora
            .then(|| self.variable(magnitude_key, part, part.precise_dtype(), lengths))
            .transpose()?;
        let tokens = self.changes.iter().find_map(|(sites, change)| match change {
            Change::Tokens(tokens) if site.is_tied_head() && sites[0].is_tied => {
                Some(tokens.clone())
            }
            _ => None,
        });
        let low_rank =
            LowRank { down, up, scale, drop_p: self.lora.drop_p, is_on_table, magnitude, tokens };
        self.changes.push((std::slice::from_ref(site), Change::LowRank(low_rank)));
        Ok(())
    }

    fn add_tokens(&mut self, TokensPlan { sites, ids }: &'a TokensPlan) -> Result<()> {
        let part = sites[0].part();
        let start = || part.base_weight()?.rows(ids.iter().copied());
        let trained = self.variable(peft::tokens_key(&sites[0]), part, part.dtype, start)?;
        let tokens = Tokens::new(ids, &trained, part.dims[0])?;
        mark(&Slot::join(&trained, Role::Table), &sites[0], format!("the tokens {ids:?}"));
        self.changes.push((sites, Change::Tokens(tokens)));
        Ok(())
    }

    fn add_whole(&mut self, sites: &'a [Site], has_named_head: bool) -> Result<()> {
        let (site, part, key) = (&sites[0], sites[0].part(), peft::key(&sites[0].name));
        // Of a tied pair, one that trains alone must not change the other.
        let is_in_place =
            part.variable().is_some() && (!site.is_tied || sites.len() > 1 || !has_named_head);
        let substitute = if is_in_place {
            self.in_place.insert(part.id);
            self.writes.extend(self.saved(&key)?.map(|values| (site, values)));
            if Runs::of(part.id).is_none() {
                self.bare_variable = Some(site.name.clone());
            }
            Substitute {
                adapted: None,
                original: Some(on_device_of(part, &part.base_value()?, part.dtype)?),
            }
        } else {
            Substitute {
                adapted: Some(self.variable(key, part, part.dtype, || part.base_value())?),
                original: None,
            }
        };
        if site.role.is_none() {
            let substitute = Arc::new(substitute);
            self.substitutes.extend(site.parts.iter().map(|part| (part.id, substitute.clone())));
            return Ok(());
        }
        let slot_of = |tensor: Tensor| {
            let slots: Vec<_> = sites
                .iter()
                .filter_map(|site| site.role)
                .map(|role| Slot::join(&tensor, role))
                .collect();
            slots[0].clone()
        };
        let Substitute { adapted, original } = substitute;
        self.changes.push((
            sites,
            Change::Whole(Substitute {
                adapted: adapted.map(slot_of),
                original: original.map(slot_of),
            }),
        ));
        Ok(())
    }

    fn add_statistic(&mut self, site: &'a Site) -> Result<()> {
        for part in &site.parts {
            let original =
                part.variable().map(|variable| tensors::own_copy(&variable)).transpose()?;
            self.substitutes.push((part.id, Arc::new(Substitute { adapted: None, original })));
        }
        self.writes.extend(self.saved(&peft::key(&site.name))?.map(|values| (site, values)));
        Ok(())
    }

    /// PEFT saves the weight under an adapted table or head, and loads it over the model's. Mostly it is the same.
    fn add_saved_base(&mut self, site: &'a Site, key: &str) -> Result<()> {
        let Some(saved) = self.saved(key)? else { return Ok(()) };
        let present =
            tensors::converted(&site.part().base_value()?, saved.dtype())?.to_device(&HOST)?;
        if !tensors::same_values(&present, &saved)? {
            self.writes.push((site, saved));
            self.replaced_bases.push((site.clone(), key.to_owned()));
        }
        Ok(())
    }

    /// Gives the model its adapters, and freezes its other variables. It returns those by name.
    pub fn attach(self, base: &Base) -> Result<BTreeMap<String, Var>> {
        for (site, values) in &self.writes {
            site.parts.iter().try_for_each(|part| overwrite(part, values))?;
        }
        let mut frozen = base.variables()?;
        frozen.retain(|_, var| !self.in_place.contains(&Slot::id_of(var)));
        self.substitutes.iter().for_each(|(id, substitute)| attached::set(*id, substitute));
        let model = Arc::new(AdaptedModel {
            _holds: frozen.values().map(|var| Hold::of_adapters(Slot::id_of(var))).collect(),
            _substitutes: self.substitutes.into_iter().map(|(_, substitute)| substitute).collect(),
            bare_variable: self.bare_variable,
        });
        for (sites, change) in self.changes {
            let adapter = Arc::new(Adapter { change, model: model.clone() });
            sites.iter().for_each(|site| set_adapter(site, Some(&adapter)));
        }
        let variables = std::mem::take(&mut *lock(self.variables.data()));
        lock(base.varmap.data()).extend(variables);
        Ok(frozen)
    }
}

pub(super) fn set_adapter(site: &Site, adapter: Option<&Arc<Adapter>>) {
    let Some(role) = site.role else { return };
    site.slots()
        .for_each(|slot| slot.set_adapter(role, adapter.cloned().map(|adapter| adapter as _)));
}

/// Tells `slot` that it belongs to the adapter of `site`.
fn mark(slot: &Slot, site: &Site, settings: String) {
    slot.set_adapts(
        site.slots().next().map(|base| Adapts { base: Arc::downgrade(base), settings }),
    );
}

fn overwrite(part: &Part, values: &Tensor) -> Result<()> {
    match (part.variable(), &part.slot) {
        (Some(variable), _) => assign(&Var::from_tensor(&variable)?, values),
        (None, Some(slot)) => {
            on_device_of(part, values, part.dtype).map(|values| slot.replace_constant(values))
        }
        (None, None) => Ok(()),
    }
}
