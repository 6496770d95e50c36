use candle_core::{DType, Tensor};

use super::tensors::{converted, require_integers};
use crate::error::{Error, Result};

/// Checked class indexes.
pub(crate) struct Targets {
    pub classes: Vec<Option<usize>>,
    /// What the sum of the losses is divided by.
    pub divisor: f64,
}

impl Targets {
    pub fn check_layout(target: &Tensor, dims: &[usize]) -> Result<()> {
        require_integers("the target", target)?;
        if target.dims() != dims {
            return Err(Error::shape("the target", target.dims(), format_args!("{dims:?}")));
        }
        Ok(())
    }

    pub fn read(
        target: &Tensor,
        dims: &[usize],
        count: usize,
        ignored: Option<i64>,
    ) -> Result<Self> {
        Self::check_layout(target, dims)?;
        let indexes = converted(target, DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
        let check = |index: i64| match usize::try_from(index) {
            _ if Some(index) == ignored => Ok(None),
            Ok(class) if class < count => Ok(Some(class)),
            _ => Err(Error::out_of_range("a target", index, count)),
        };
        let classes = indexes.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        let divisor = classes.iter().flatten().count().max(1) as f64;
        Ok(Self { classes, divisor })
    }
}
