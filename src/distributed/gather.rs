//! Giving each sharded layer the FP8 weight that a cast of its whole master would.

use candle_core::{DType, Tensor};

use super::message::{self, Reader, stacked};
use super::team::{Team, buckets};
use crate::backend::{self, Encoded, Factor, Fp8Weight, tensors};
use crate::error::Result;
use crate::fp8::Scaling;
use crate::optim::{AnyAdam, Shard, TrainedVar};
use crate::param::{Fp8Mode, Slot};

/// A weight, and the casts that its recipe needs.
struct Wanted<'a> {
    variable: &'a TrainedVar,
    slot: &'a Slot,
    plain: ShardCast,
    transposed: Option<ShardCast>,
    /// The bits of the values that decide its [headroom](backend::Cast::shifts), as U32. At first they are
    /// zero outside this rank's rows.
    hashed: Option<Tensor>,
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

    fn leave_headroom(&mut self) -> Result<()> {
        let Some(hashed) = &self.hashed else { return Ok(()) };
        let floats = |bits: &Tensor| tensors::from_bytes(bits, DType::F32, bits.dims());
        let headroom = backend::headroom(&floats(hashed)?.to_vec1()?);
        for cast in [&mut self.plain].into_iter().chain(&mut self.transposed) {
            if cast.largest.elem_count() > 0 {
                let raised = (floats(&cast.largest)? * f64::from(headroom))?;
                cast.largest = tensors::from_bytes(&raised, DType::U32, raised.dims())?;
            }
        }
        Ok(())
    }
}

/// [`Wanted::hashed`] for this rank's rows of a weight.
fn own_hashed(variable: &TrainedVar, shard: &Shard, mode: Fp8Mode) -> Result<Option<Tensor>> {
    let (grid, var) = (variable.whole_grid(), variable.var());
    if !mode.shifts(grid.len()) {
        return Ok(None);
    }
    let own = shard.rows.start * grid.cols..shard.rows.end * grid.cols;
    let positions: Vec<_> = backend::hashed_positions(grid.len()).collect();
    let mut bits = vec![0u32; positions.len()];
    if !own.is_empty() {
        let nearest =
            positions.iter().map(|at| (at.clamp(&own.start, &(own.end - 1)) - own.start) as i64);
        let values = var
            .detach()
            .flatten_all()?
            .index_select(&Tensor::from_iter(nearest, var.device())?, 0)?;
        let values = values.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        for ((bits, at), value) in bits.iter_mut().zip(&positions).zip(values) {
            *bits = if own.contains(at) { value.to_bits() } else { 0 };
        }
    }
    Ok(Some(Tensor::new(bits, var.device())?))
}

impl Team {
    pub(super) fn gather_weights(&self, optimizer: &AnyAdam) -> Result<()> {
        let backend = backend::of(&self.device)?;
        let mut wanted = Vec::new();
        for variable in optimizer.variables() {
            let Some(shard) = variable.shard() else { continue };
            let Some((slot, mode)) = variable.slot().and_then(|slot| Some((slot, slot.fp8()?)))
            else {
                continue;
            };
            let cast = |scaling| -> Result<_> {
                Ok(ShardCast { scaling, largest: backend.largest(variable.var(), scaling)? })
            };
            let plain = cast(mode.recipe.plain_scaling())?;
            let transposed = mode.recipe.transposed_scaling().map(cast).transpose()?;
            wanted.push(Wanted {
                variable,
                slot,
                plain,
                transposed,
                hashed: own_hashed(variable, shard, mode)?,
            });
        }
        if wanted.is_empty() {
            return Ok(());
        }
        self.agree_on_largest(&mut wanted)?;
        wanted.iter_mut().try_for_each(Wanted::leave_headroom)?;
        let values = |own: &Wanted| own.variable.whole_grid().len() * own.casts().count();
        buckets(&wanted, values).into_iter().try_for_each(|bucket| self.gather_bucket(bucket))
    }

    /// A row is on one rank. Every other scale needs the maximum over all, which joins the hashed values too.
    fn agree_on_largest(&self, wanted: &mut [Wanted]) -> Result<()> {
        let mut shared = Vec::new();
        for Wanted { plain, transposed, hashed, .. } in wanted {
            let casts =
                [plain].into_iter().chain(transposed).filter(|cast| cast.scaling != Scaling::Rows);
            shared.extend(casts.map(|cast| &mut cast.largest).chain(hashed));
        }
        let own: Vec<_> = shared.iter().map(|bits| (**bits).clone()).collect();
        let count = own.iter().map(Tensor::elem_count).sum();
        if count == 0 {
            return Ok(());
        }
        let mut incoming = self.all_gather(&own)?;
        let all = incoming.iter_mut().map(|reader| reader.tensor(DType::U32, &[1, count]));
        let agreed = stacked(all.collect::<Result<_>>()?)?.max(0)?;
        let mut start = 0;
        for bits in shared {
            *bits = agreed.narrow(0, start, bits.elem_count())?;
            start += bits.elem_count();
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
