//! Adding adapters to the weights that they lie over.

use std::path::Path;

use candle_core::{DType, Tensor, Var};

use super::Adapters;
use crate::error::{Error, Result};
use crate::file;
use crate::param::assign;
use crate::weights::Site;
use crate::weights::export::Export;

/// Fails if rounding `sum` to the 16 bits of `var` would erase much of what it adds to that.
fn require_change_kept(name: &str, var: &Var, sum: &Tensor) -> Result<()> {
    if var.dtype().size_in_bytes() > 2 {
        return Ok(());
    }
    let (before, rounded) = (var.detach().to_dtype(sum.dtype())?, sum.to_dtype(var.dtype())?);
    let change = (sum - &before)?;
    let dot =
        |other: &Tensor| (&change * other)?.sum_all()?.to_dtype(DType::F64)?.to_scalar::<f64>();
    if dot(&(rounded.to_dtype(sum.dtype())? - before)?)? >= 0.9 * dot(&change)? {
        return Ok(());
    }
    let dtype = var.dtype().as_str();
    Err(Error::mismatch(
        name,
        format!("is {dtype}, which would round its adapter's change away: use `export_merged`"),
    ))
}

/// The variable that can take the adapter of `sites`.
fn target_of(sites: &[Site]) -> Result<Var> {
    let site = &sites[0];
    if site.is_tied && sites.len() == 1 {
        return Err(Error::mismatch(
            &site.name,
            "is tied to another layer, which a merge would change too: use `export_merged`",
        ));
    }
    let constant = || {
        Error::mismatch(
            &site.name,
            "is a constant, which cannot take an adapter's change: use `export_merged`",
        )
    };
    Ok(Var::from_tensor(&site.part().variable().ok_or_else(constant)?)?)
}

impl Adapters {
    /// Adds each adapter to its layer's weight, and then [removes](Self::remove) them.
    ///
    /// # Errors
    /// A weight that cannot hold the change: a constant, a table or a head that is adapted apart from the one
    /// that it is tied to, or a 16-bit variable whose rounding would lose a tenth of it. Use
    /// [`Self::export_merged`]. The model then keeps its adapters.
    pub fn merge(&mut self) -> Result<()> {
        self.base.variables()?;
        let low_ranks =
            self.plan.low_ranks.iter().map(|low_rank| std::slice::from_ref(&low_rank.site));
        let tokens = self.plan.tokens.iter().map(|tokens| &tokens.sites[..]);
        let copied = self
            .plan
            .whole
            .iter()
            .filter(|sites| sites[0].part().trained_copy(sites[0].role).is_some());
        let mut planned = Vec::new();
        for sites in low_ranks.chain(tokens).chain(copied.map(Vec::as_slice)) {
            let (site, var) = (&sites[0], target_of(sites)?);
            let sum = site.part().value(site.role)?;
            file::check_assignable(&site.name, &sum, &var)?;
            require_change_kept(&site.name, &var, &sum)?;
            planned.push((site, var));
        }
        for (site, var) in planned {
            assign(&var, &site.part().value(site.role)?)?;
        }
        self.remove();
        Ok(())
    }

    /// Writes the whole model with the adapters merged in, as [`Pretrained::export`](crate::Pretrained::export)
    /// does, and leaves the model as it is.
    pub fn export_merged(&self, path: impl AsRef<Path>) -> Result<()> {
        Export::default().write(&self.base, path.as_ref())
    }
}
