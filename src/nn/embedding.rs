//! The embedding table.

use std::sync::Arc;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::adapter::{self, Adapter, Change};
use super::derived::Sources;
use super::precision::{in_f32, is_16_bit};
use super::{ops_for, rounded, scopes};
use crate::autograd::graph::{self, Backward};
use crate::autograd::modes;
use crate::backend::{Constant, Quantized, SparseRows, Weight, tensors};
use crate::fp8::Grid;
use crate::param::{Piece, Role, Route, Slot};

/// A lookup table, which always keeps its variable and dtype. For a 16-bit table in an F32 model, see
/// [`weights_in_f16`](super::weights_in_f16).
///
/// Under a low-bit optimizer, or one in lazy mode, a lookup's gradient holds only the rows that it
/// touched. A [`Linear`](super::Linear) built from [`Self::embeddings`] is a tied head: it
/// casts no operand to FP8, and a low-bit optimizer has its gradient stored as block-scaled FP8.
#[derive(Clone, Debug)]
pub struct Embedding {
    table: candle_nn::Embedding,
    pub(crate) slot: Arc<Slot>,
    sources: Sources,
}

impl Embedding {
    /// A table of shape `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        let slot = Slot::join(&embeddings, Role::Table);
        let sources = Sources::of([&embeddings]);
        Self { table: candle_nn::Embedding::new(embeddings, hidden_size), slot, sources }
    }

    /// The table, without any [adapter](crate::Adapters). A gradient through it adds to the lookups'.
    ///
    /// That of a [quantized](crate::WeightFormat) table has no values. It serves to tie a `Linear`, and any op on it fails.
    pub fn embeddings(&self) -> &Tensor {
        self.table.embeddings()
    }

    /// The width of a row.
    pub fn hidden_size(&self) -> usize {
        self.table.hidden_size()
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        self.sources.run("Embedding", indexes, |indexes| {
            adapter::require_original(&self.slot, Role::Table)?;
            let layer = self.in_use();
            let rows = layer.adapted(indexes, layer.look_up(indexes)?)?;
            if layer.slot.target_in_use(Role::Table).is_none() {
                return Ok(rows);
            }
            let table = rounded::weight_in_use(&layer.slot, Role::Table)?;
            let blocks = table.quantized().expect("a weight with a target is rounded");
            Ok(graph::finish(rounded::straight_through(layer.decoded(blocks, indexes)?, &rows)?))
        })
    }
}

impl Embedding {
    /// This layer with the table that a forward uses now.
    pub(crate) fn in_use(&self) -> Self {
        let slot = adapter::slot_in_use(&self.slot, Role::Table);
        match slot.weight() {
            Weight::Tensor(table) if slot.id != self.slot.id => Self {
                table: candle_nn::Embedding::new(table, self.hidden_size()),
                slot,
                sources: self.sources.clone(),
            },
            _ => self.clone(),
        }
    }

    /// The one that is attached, unless it is switched off.
    pub(crate) fn adapter(&self) -> Option<Arc<Adapter>> {
        Adapter::in_use(&self.slot, Role::Table)
    }

    /// `rows`, which `indexes` have in the table, with any adapter.
    fn adapted(&self, indexes: &Tensor, rows: Tensor) -> Result<Tensor> {
        let Some(adapter) = self.adapter().filter(|_| indexes.elem_count() > 0) else {
            return Ok(rows);
        };
        let (ids, flat) =
            (indexes.flatten_all()?.contiguous()?, rows.reshape(((), self.hidden_size()))?);
        let adapted = match &adapter.change {
            Change::LowRank(low_rank) => low_rank.look_up(&self.slot, &ids, &flat)?,
            Change::Tokens(tokens) => tokens.look_up(&ids, &flat)?,
            Change::Whole(_) => flat,
        };
        adapted.reshape(rows.shape()).map(graph::finish)
    }

    fn decoded(&self, table: &Quantized, indexes: &Tensor) -> Result<Tensor> {
        let rows = table.rows_at(&indexes.flatten_all()?, self.slot.dtype)?;
        rows.reshape([indexes.dims(), &[self.hidden_size()]].concat())
    }

    fn rows_of(&self, table: &Tensor, indexes: &Tensor) -> Result<Tensor> {
        let rows = tensors::rows_at(table, &indexes.flatten_all()?)?;
        rows.reshape([indexes.dims(), &[self.hidden_size()]].concat())
    }

    fn look_up(&self, indexes: &Tensor) -> Result<Tensor> {
        let route = self.slot.route(|wants| wants.rows)?;
        let table = match self.slot.weight() {
            Weight::Tensor(table) if !matches!(route, Route::Dense(_)) => table.detach(),
            Weight::Constant(Constant::Quantized(table)) => return self.decoded(&table, indexes),
            _ if is_16_bit(self.embeddings()) || is_plain(self.embeddings()) => {
                return self.look_up_summing_in_f32(indexes);
            }
            _ => return self.table.forward(indexes),
        };
        let grid = Grid::of(table.dims());
        let rows = self.rows_of(&table, indexes)?.to_dtype(self.slot.dtype)?;
        let Route::Carried(carrier) = route else { return Ok(rows) };
        carrier.note_forward();
        let (slot, operands, indexes) =
            (self.slot.clone(), carrier.operands(), indexes.flatten_all()?);
        let backward = move |Backward { dy, .. }: Backward| {
            let rows = SparseRows::summing(&without_padding(&indexes)?, dy, grid)?;
            carrier.send(&slot, Piece::Rows(rows))
        };
        let value = (tensors::copied_storage(&rows)?, rows.dims());
        Ok(graph::attach(
            "embedding",
            &operands.iter().map(Some).collect::<Vec<_>>(),
            value,
            backward,
        )?)
    }

    /// candle would add up the gradients of a repeated row in 16 bits, and copy a whole table to do so.
    fn look_up_summing_in_f32(&self, indexes: &Tensor) -> Result<Tensor> {
        if modes::second_order() {
            return in_f32([self.embeddings()], |[table]| self.rows_of(table, indexes));
        }
        let (table, flat) = (self.embeddings().detach(), indexes.flatten_all()?.contiguous()?);
        let rows = self.rows_of(&table, indexes)?;
        let backward = move |Backward { dy, .. }: Backward| {
            let dy =
                tensors::converted(dy, DType::F32)?.reshape((flat.elem_count(), table.dim(1)?))?;
            let (indexes, dims) = (without_padding(&flat)?, tensors::matrix_dims(&table));
            let sum = match ops_for(&[&dy])?.table_gradient(&dy, &indexes, dims)? {
                Some(sum) => sum,
                None => {
                    Tensor::zeros(&dims, DType::F32, table.device())?.index_add(&flat, &dy, 0)?
                }
            };
            Ok(vec![Some(sum.to_dtype(table.dtype())?)])
        };
        let value = (tensors::copied_storage(&rows)?, rows.dims());
        let table = self.embeddings();
        Ok(if graph::tracks(table) && is_plain(table) {
            graph::attach_unguarded("embedding", &[table], value, Box::new(backward))?
        } else {
            graph::attach("embedding", &[Some(table)], value, backward)?
        })
    }
}

/// An F32 matrix whose gradient need not be differentiable.
fn is_plain(table: &Tensor) -> bool {
    table.dtype() == DType::F32 && table.rank() == 2 && !modes::second_order()
}

/// candle looks up zeros for the largest value of the index type. Only U8's can be a row of the table.
fn without_padding(indexes: &Tensor) -> Result<Tensor> {
    if indexes.dtype() != DType::U8 || indexes.elem_count() == 0 {
        return Ok(indexes.clone());
    }
    let outside = Tensor::full(u32::MAX, indexes.shape(), indexes.device())?;
    indexes.eq(u8::MAX)?.where_cond(&outside, &indexes.to_dtype(DType::U32)?)
}

/// A table of `in_size` rows, initialised as candle's is.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let fetch =
        |vb: VarBuilder| Ok(candle_nn::embedding(in_size, out_size, vb)?.embeddings().clone());
    let (table, _slot) = scopes::fetch_weight(&vb, Role::Table, fetch)?;
    Ok(Embedding::new(table, out_size))
}
