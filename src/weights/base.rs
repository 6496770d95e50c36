//! A whole model, as its variables and constants by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Var;
use candle_nn::VarMap;

use super::adapters::peft;
use super::{Part, Pretrained};
use crate::autograd::attached;
use crate::error::Result;
use crate::param::{Kind, Origin, Role, Slot, placeholder};
use crate::sync::lock;

/// The name of a head that has no weight of its own, because it is tied to the embeddings.
pub(crate) const HEAD_WEIGHT: &str = "lm_head.weight";

/// What [`Adapters`](crate::Adapters) takes as a model: its `&VarMap`, the `&Pretrained` that it was built from,
/// or a [`&Decoder`](crate::models::Decoder).
#[derive(Clone)]
pub struct Base {
    pub(crate) varmap: VarMap,
    pub(crate) origins: Vec<Arc<Origin>>,
    /// One that the model has read twice has two parts.
    pub(crate) constants: BTreeMap<String, Vec<Part>>,
    /// Whether it is a language model whose every layer is known.
    pub(crate) is_decoder: bool,
}

impl From<&VarMap> for Base {
    fn from(varmap: &VarMap) -> Self {
        Self::new(varmap, attached::find(varmap))
    }
}

impl From<&Pretrained> for Base {
    fn from(files: &Pretrained) -> Self {
        Self::new(&files.origin.varmap, Some(files.origin.clone()))
    }
}

/// One use of a tensor in the model. A table and the head that is tied to it are two.
#[derive(Clone)]
pub(crate) struct Site {
    pub name: String,
    pub parts: Vec<Part>,
    /// `None` for a bias, a gain, and all else that is not a Linear's weight, a table or a statistic.
    pub role: Option<Role>,
    pub is_tied: bool,
}

impl Site {
    pub fn part(&self) -> &Part {
        &self.parts[0]
    }

    /// That of its layer.
    pub fn path(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    pub fn is(&self, role: Role) -> bool {
        self.role == Some(role)
    }

    pub fn is_tied_head(&self) -> bool {
        self.is_tied && self.is(Role::Linear)
    }

    pub fn slots(&self) -> impl Iterator<Item = &Arc<Slot>> {
        self.parts.iter().filter_map(|part| part.slot.as_ref())
    }

    /// Whether adapters give a table and its tied `head` different values.
    pub fn differs_from(&self, head: &Self) -> bool {
        let [table, head] = [self, head].map(|site| site.part().adapter(site.role));
        table.as_ref().map(Arc::as_ptr) != head.as_ref().map(Arc::as_ptr)
    }
}

impl Base {
    /// With the constants of `known`, and of the files that any variable came from.
    pub(crate) fn new(varmap: &VarMap, known: Option<Arc<Origin>>) -> Self {
        let mut origins = Vec::from_iter(known);
        for origin in
            varmap.all_vars().iter().filter_map(|var| attached::find::<Origin>(Slot::id_of(var)))
        {
            if !origins.iter().any(|other| Arc::ptr_eq(other, &origin)) {
                origins.push(origin);
            }
        }
        let mut constants: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for origin in &origins {
            for (id, given) in origin.all_given() {
                if matches!(given.kind, Kind::Constant | Kind::Unread) {
                    constants
                        .entry(given.name.clone())
                        .or_default()
                        .extend(Part::of_constant(origin, id, &given));
                }
            }
        }
        Self { varmap: varmap.clone(), origins, constants, is_decoder: false }
    }

    /// It fails if one is sharded.
    pub(crate) fn variables(&self) -> Result<BTreeMap<String, Var>> {
        variables_of(&self.varmap)
    }

    /// Every use of a variable or a constant, sorted by name but for a tied head, which comes last.
    pub(crate) fn sites(&self) -> Vec<Site> {
        let mut named = self.constants.clone();
        let variables = lock(self.varmap.data()).clone();
        named.extend(variables.into_iter().map(|(name, var)| (name, vec![Part::of_tensor(&var)])));
        let has_own_head = named.contains_key(HEAD_WEIGHT);
        let (mut sites, mut heads) = (Vec::new(), Vec::new());
        for (name, mut parts) in named {
            // Of two models that read the same constant, an export is to take the one with adapters.
            parts.sort_by_key(|part| {
                ![None, Some(Role::Linear), Some(Role::Table)]
                    .iter()
                    .any(|&role| part.is_adapted(role))
            });
            let with_role = |role| -> Vec<_> {
                let fits = |part: &Part| match role {
                    Role::Statistic => part.variable().is_some(),
                    _ => part.dims.len() == 2 && part.dtype.is_float(),
                };
                parts.iter().filter(|part| part.has(role) && fits(part)).cloned().collect()
            };
            let [tables, linears, statistics] =
                [Role::Table, Role::Linear, Role::Statistic].map(with_role);
            let is_tied = !tables.is_empty() && !linears.is_empty();
            let (role, parts) = if !tables.is_empty() && name != HEAD_WEIGHT {
                heads.extend((is_tied && !peft::is_adapter_variable(&name)).then_some(linears));
                (Some(Role::Table), tables)
            } else if !linears.is_empty() {
                (Some(Role::Linear), linears)
            } else if !statistics.is_empty() {
                (Some(Role::Statistic), statistics)
            } else {
                (None, parts)
            };
            sites.push(Site { name, parts, role, is_tied });
        }
        if let (Ok([parts]), false) = (<[_; 1]>::try_from(heads), has_own_head) {
            sites.push(Site {
                name: HEAD_WEIGHT.to_owned(),
                parts,
                role: Some(Role::Linear),
                is_tied: true,
            });
        }
        sites
    }
}

/// It fails if one is sharded.
pub(crate) fn variables_of(varmap: &VarMap) -> Result<BTreeMap<String, Var>> {
    let all: BTreeMap<_, _> = lock(varmap.data()).clone().into_iter().collect();
    all.iter().try_for_each(|(name, var)| placeholder::refuse(name, var))?;
    Ok(all)
}

impl std::fmt::Debug for Base {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Base").field("constants", &self.constants.len()).finish_non_exhaustive()
    }
}
