//! Sequences that start alike, as the answers to one prompt do. Under causal attention such tokens have the same
//! states, so the layers compute each once, and only attention sees the sequences whole.

use candle_core::{Device, Result, Tensor};

use crate::backend::HOST;
use crate::backend::tensors::{matrix_dims, uploaded};

/// A smaller share of repeated tokens would not repay copying the states.
const LEAST_SAVING: f64 = 0.05;

/// Its methods take the rows of a tensor's last dimension, and give a matrix.
#[derive(Clone, Debug)]
pub(crate) struct Overlap {
    /// For each token, its place among the distinct ones.
    sources: Tensor,
    /// For each distinct token, its first place among all.
    firsts: Tensor,
}

impl Overlap {
    /// With the distinct ones of `ids`, which `lengths` divide. Each sequence is compared with the one before it.
    pub fn find(
        ids: &[u32],
        lengths: &[usize],
        device: &Device,
    ) -> Result<Option<(Self, Vec<u32>)>> {
        let (mut sources, mut firsts, mut before) = (Vec::<i64>::new(), Vec::new(), 0..0);
        for &length in lengths {
            let own = before.end..before.end + length;
            let pairs = ids[before.clone()].iter().zip(&ids[own.clone()]);
            let shared = pairs.take_while(|(earlier, id)| earlier == id).count();
            sources.extend_from_within(before.start..before.start + shared);
            sources.extend((firsts.len() as i64..).take(length - shared));
            firsts.extend((own.start + shared..own.end).map(|place| place as i64));
            before = own;
        }
        if firsts.len() as f64 > (1.0 - LEAST_SAVING) * ids.len() as f64 {
            return Ok(None);
        }
        let distinct = firsts.iter().map(|&place| ids[place as usize]).collect();
        let upload = |places: Vec<i64>| uploaded(&Tensor::new(places, &HOST)?, device);
        Ok(Some((Self { sources: upload(sources)?, firsts: upload(firsts)? }, distinct)))
    }

    /// The tokens of all the sequences.
    pub fn len(&self) -> usize {
        self.sources.elem_count()
    }

    /// A row for each token, from one for each distinct token.
    pub fn spread(&self, x: &Tensor) -> Result<Tensor> {
        matrix(x)?.index_select(&self.sources, 0)
    }

    /// The backward of [`Self::spread`].
    pub fn spread_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        summed_into(self.firsts.elem_count(), &self.sources, dy)
    }

    /// A row for each distinct token, from one for each token.
    pub fn distinct(&self, x: &Tensor) -> Result<Tensor> {
        matrix(x)?.index_select(&self.firsts, 0)
    }

    /// The backward of [`Self::distinct`].
    pub fn distinct_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        summed_into(self.len(), &self.firsts, dy)
    }
}

fn matrix(x: &Tensor) -> Result<Tensor> {
    x.reshape(&matrix_dims(x))?.contiguous()
}

fn summed_into(rows: usize, places: &Tensor, x: &Tensor) -> Result<Tensor> {
    let x = matrix(x)?;
    Tensor::zeros((rows, x.dim(1)?), x.dtype(), x.device())?.index_add(places, &x, 0)
}
