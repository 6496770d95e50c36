//! The products `dW = dy^T x` of one backward, which become packed gradients.

use std::sync::Arc;

use crate::backend::{self, Arithmetic, Array, Factor};
use crate::error::Result;
use crate::fp8::{Encoding, NoiseKey};
use crate::param::{Contribution, Parcel, Piece, Slot};

pub(in crate::nn) struct WeightProduct {
    pub slot: Arc<Slot>,
    pub dy_t: Factor,
    pub input_t: Factor,
    pub encoding: Encoding,
    pub arithmetic: Arithmetic,
}

impl WeightProduct {
    fn may_be_deferred(&self) -> bool {
        Contribution::may_defer(&self.slot, [&self.dy_t, &self.input_t])
    }

    /// Whether both can be parts of one product.
    fn joins(&self, other: &Self) -> bool {
        let is_alike = (self.encoding, self.arithmetic) == (other.encoding, other.arithmetic);
        is_alike
            && self.input_t.is(&other.input_t)
            && !self.may_be_deferred()
            && !other.may_be_deferred()
    }
}

/// One weight's gradient from the chunks so far.
struct ChunkSum {
    slot: Arc<Slot>,
    sum: Array,
    /// That of the finished gradient.
    encoding: Encoding,
    chunks: u64,
}

#[derive(Default)]
pub(in crate::nn) struct WeightGradients {
    waiting: Vec<WeightProduct>,
    /// Only in a node that runs a chunk of its rows at a time.
    sums: Option<Vec<ChunkSum>>,
    done: Parcel,
}

impl WeightGradients {
    pub fn push(&mut self, product: WeightProduct) {
        self.waiting.push(product);
    }

    /// From now on, the products of each weight are summed in 16 bits, and packed once.
    pub fn sum_chunks(&mut self) {
        self.sums.get_or_insert_default();
    }

    /// Computes the products that wait. Those of one input are one product, which packs that once.
    pub fn multiply(&mut self) -> Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        if let Some(sums) = &mut self.sums {
            return waiting.iter().try_for_each(|product| add_chunk(sums, product));
        }
        for group in waiting.chunk_by(WeightProduct::joins) {
            let WeightProduct { ref slot, ref dy_t, ref input_t, encoding, arithmetic } = group[0];
            let backend = backend::of(&slot.device)?;
            if group.len() == 1 {
                let product = move |a: &Factor, b: &Factor| {
                    backend.multiply_packed(a, b, encoding, arithmetic)
                };
                self.done.push(Contribution::of_product(slot, [dy_t, input_t], product)?);
                continue;
            }
            let all: Vec<_> = group.iter().map(|product| &product.dy_t).collect();
            let arrays = backend.multiply_each_packed(&all, input_t, encoding, arithmetic)?;
            self.done.extend(
                group.iter().zip(arrays).map(|(product, array)| packed(&product.slot, array)),
            );
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Parcel> {
        self.multiply()?;
        for ChunkSum { slot, sum, encoding, .. } in self.sums.into_iter().flatten() {
            self.done.push(packed(&slot, sum.transcoded(encoding)?));
        }
        Ok(self.done)
    }
}

fn packed(slot: &Arc<Slot>, array: Array) -> Arc<Contribution> {
    Contribution::new(slot, Piece::Packed(Arc::new(array)))
}

fn add_chunk(sums: &mut Vec<ChunkSum>, product: &WeightProduct) -> Result<()> {
    let WeightProduct { ref slot, ref dy_t, ref input_t, encoding, arithmetic } = *product;
    let index = sums.iter().position(|sum| sum.slot.id == slot.id).unwrap_or(sums.len());
    if index == sums.len() {
        let wide = if encoding == Encoding::F32 { encoding } else { Encoding::ScaledF16 };
        let sum = Array::zeros(wide, slot.grid(), &slot.device)?;
        sums.push(ChunkSum { slot: slot.clone(), sum, encoding, chunks: 0 });
    }
    let ChunkSum { sum, chunks, .. } = &mut sums[index];
    *chunks += 1;
    backend::of(&slot.device)?.add_product([dy_t, input_t], sum, arithmetic, NoiseKey::new(*chunks))
}
