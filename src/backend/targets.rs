use candle_core::{DType, Tensor};

use super::tensors::converted;
use crate::error::{Error, Result};

/// Checked class indexes.
pub(crate) struct Targets {
    pub classes: Vec<Option<usize>>,
    /// What the sum of the losses is divided by.
    pub divisor: f64,
}

impl Targets {
    pub fn check_layout(target: &Tensor, dims: &[usize]) -> Result<()> {
        if !target.dtype().is_int() || target.dims() != dims {
            let expected = format!("integers of shape {dims:?}");
            return Err(Error::invalid("the target", format!("{target:?}"), expected));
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
            _ => Err(Error::invalid("a target", index, format!("in 0..{count}"))),
        };
        let classes = indexes.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        let divisor = classes.iter().flatten().count().max(1) as f64;
        Ok(Self { classes, divisor })
    }
}
