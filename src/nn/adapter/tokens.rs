//! A few rows of a table or a head that train, while the others stay.

use candle_core::{D, Module, Tensor};

use crate::error::Result;
use crate::nn::precision::{in_f32, widened};
use crate::nn::{Embedding, Linear};

#[derive(Clone)]
pub(crate) struct Tokens {
    pub ids: Tensor,
    /// The trained rows, which replace those of the weight.
    table: Embedding,
    /// The same rows as a tied head, which never rounds them to FP8.
    pub head: Linear,
    /// For each row of the weight, its place among the trained ones, or else 0.
    places: Tensor,
    /// For each row of the weight, whether it trains, as U8 of shape `[rows, 1]`.
    is_trained: Tensor,
}

impl Tokens {
    /// `trained` has a row for each of `ids`, which are distinct and below `rows`.
    pub fn new(ids: &[u32], trained: &Tensor, rows: usize) -> Result<Self> {
        let (mut places, mut is_trained) = (vec![0; rows], vec![0u8; rows]);
        for (&id, place) in ids.iter().zip(0u32..) {
            (places[id as usize], is_trained[id as usize]) = (place, 1);
        }
        Ok(Self {
            ids: Tensor::new(ids, trained.device())?,
            table: Embedding::new(trained.clone(), trained.dim(1)?),
            head: Linear::new(trained.clone(), None),
            places: Tensor::new(places, trained.device())?,
            is_trained: Tensor::from_vec(is_trained, (rows, 1), trained.device())?,
        })
    }

    pub(super) fn merged(
        &self,
        weight: &Tensor,
        read: fn(&Linear) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let trained = widened(&read(&self.head)?)?;
        let weight = weight.to_device(trained.device())?.to_dtype(trained.dtype())?;
        let stays =
            self.is_trained.to_device(weight.device())?.eq(0u8)?.to_dtype(weight.dtype())?;
        Ok(weight.broadcast_mul(&stays)?.index_add(
            &self.ids.to_device(weight.device())?,
            &trained,
            0,
        )?)
    }

    /// The `rows` that `ids` have in the table, with the trained ones in their places.
    pub(in crate::nn) fn look_up(&self, ids: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let trained = self.table.forward(&self.places.index_select(ids, 0)?)?;
        let is_trained = self.is_trained.index_select(ids, 0)?.broadcast_as(rows.shape())?;
        Ok(is_trained.where_cond(&trained, rows)?)
    }

    /// The output of the head `layer` with the trained rows. `y` is its output without.
    pub(in crate::nn) fn forward(&self, layer: &Linear, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Ok(in_f32([y, &self.head.forward(x)?], |[y, trained]| {
            let trained = match layer.bias() {
                Some(bias) => trained.broadcast_add(&widened(bias)?.index_select(&self.ids, 0)?)?,
                None => trained.clone(),
            };
            let change = (trained - y.index_select(&self.ids, D::Minus1)?)?;
            y.index_add(&self.ids, &change, D::Minus1)
        })?)
    }
}
