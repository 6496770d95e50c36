//! Giving each sharded layer the FP8 weight that a cast of its whole master would.

use candle_core::{DType, Tensor};

use super::message::{self, Reader, stacked};
use super::team::{Team, buckets};
use crate::backend::{self, Encoded, Factor, Fp8Weight};
use crate::error::Result;
use crate::fp8::Scaling;
use crate::optim::{AnyAdam, TrainedVar};
use crate::param::Slot;

/// A weight, and the casts that its recipe needs.
struct Wanted<'a> {
    variable: &'a TrainedVar,
    slot: &'a Slot,
    plain: ShardCast,
    transposed: Option<ShardCast>,
}

struct ShardCast {
    scaling: Scaling,
    /// At first of this rank's rows, and then of the whole weight.
    largest: Tensor,
}

impl Wanted<'_> {
    fn casts(&self) -> impl Iterator<Item = &ShardCast> {
        [&self.plain].into_iter().chain(&self.transposed)
    }
}

impl Team {
    pub(super) fn gather_weights(&self, optimizer: &AnyAdam) -> Result<()> {
        let backend = backend::of(&self.device)?;
        let mut wanted = Vec::new();
        for variable in optimizer.variables().iter().filter(|own| own.shard().is_some()) {
            let Some((slot, mode)) = variable.slot().and_then(|slot| Some((slot, slot.fp8()?)))
            else {
                continue;
            };
            let cast = |scaling| -> Result<_> {
                Ok(ShardCast { scaling, largest: backend.largest(variable.var(), scaling)? })
            };
            let plain = cast(mode.recipe.plain_scaling())?;
            let transposed = mode.recipe.transposed_scaling().map(cast).transpose()?;
            wanted.push(Wanted { variable, slot, plain, transposed });
        }
        if wanted.is_empty() {
            return Ok(());
        }
        self.agree_on_largest(&mut wanted)?;
        let values = |own: &Wanted| own.variable.whole_grid().len() * own.casts().count();
        buckets(&wanted, values).into_iter().try_for_each(|bucket| self.gather_bucket(bucket))
    }

    /// A row is on one rank. Every other scale needs the maximum over all.
    fn agree_on_largest(&self, wanted: &mut [Wanted]) -> Result<()> {
        let casts = wanted
            .iter_mut()
            .flat_map(|own| [&mut own.plain].into_iter().chain(&mut own.transposed));
        let shared: Vec<_> = casts.filter(|cast| cast.scaling != Scaling::Rows).collect();
        let own: Vec<_> = shared.iter().map(|cast| cast.largest.clone()).collect();
        let count = own.iter().map(Tensor::elem_count).sum();
        if count == 0 {
            return Ok(());
        }
        let mut incoming = self.all_gather(&own)?;
        let all = incoming.iter_mut().map(|reader| reader.tensor(DType::U32, &[1, count]));
        let agreed = stacked(all.collect::<Result<_>>()?)?.max(0)?;
        let mut start = 0;
        for cast in shared {
            cast.largest = agreed.narrow(0, start, cast.largest.elem_count())?;
            start += cast.largest.elem_count();
        }
        message::finish(incoming)
    }

    fn gather_bucket(&self, bucket: &[Wanted]) -> Result<()> {
        let backend = backend::of(&self.device)?;
        let (mut outgoing, mut own_scales) = (Vec::new(), Vec::new());
        for own in bucket {
            for ShardCast { scaling, largest } in own.casts() {
                let Encoded { codes, scales } =
                    backend.encode_under(own.variable.var(), *scaling, largest)?;
                outgoing.push(codes);
                outgoing.extend((*scaling == Scaling::Rows).then(|| scales.clone()));
                own_scales.push(scales);
            }
        }
        let mut incoming = self.all_gather(&outgoing)?;
        let mut own_scales = own_scales.into_iter();
        for own in bucket {
            let mut factors = Vec::new();
            for (cast, scales) in own.casts().zip(&mut own_scales) {
                factors.push(self.read_factor(
                    &mut incoming,
                    own.variable,
                    cast.scaling,
                    scales,
                )?);
            }
            let plain = factors.remove(0);
            own.slot.set_gathered(Fp8Weight { plain, transposed: factors.pop() });
        }
        message::finish(incoming)
    }

    /// The next cast in every rank's message, as one factor.
    fn read_factor(
        &self,
        incoming: &mut [Reader],
        variable: &TrainedVar,
        scaling: Scaling,
        own_scales: Tensor,
    ) -> Result<Factor> {
        let grid = variable.whole_grid();
        let (mut codes, mut row_scales) = (Vec::new(), Vec::new());
        for (rank, reader) in incoming.iter_mut().enumerate() {
            let rows = self.part(grid.rows, rank).len();
            codes.push(reader.tensor(DType::U8, &[rows, grid.cols])?);
            if scaling == Scaling::Rows {
                row_scales.push(reader.tensor(DType::F32, &[rows])?);
            }
        }
        let scales = if scaling == Scaling::Rows { stacked(row_scales)? } else { own_scales };
        backend::of(&self.device)?.assemble(&Encoded { codes: stacked(codes)?, scales }, scaling)
    }
}
