//! Summing the ranks' gradients.
//!
//! Each rank sums some rows of every dense gradient, in f32 and in the order of the ranks. Unless
//! the weight is sharded, all then gather those sums. Sparse rows are gathered, and summed by all.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::message::{self, stacked};
use super::team::{Team, buckets};
use crate::backend::{Array, GradientSum, SparseRows};
use crate::error::Result;
use crate::fp8::{Encoding, Grid, NoiseKey};
use crate::optim::AnyAdam;

/// What one rank has for one variable. It travels as a word.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Absent,
    Dense,
    Rows(usize),
}

impl Presence {
    pub fn word_of(terms: &GradientSum) -> u64 {
        match &terms.rows {
            _ if terms.has_dense() => 1,
            Some(rows) => 2 + rows.count() as u64,
            None => 0,
        }
    }

    pub fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Absent,
            1 => Self::Dense,
            rows => Self::Rows(rows as usize - 2),
        }
    }
}

pub(super) struct Reduction<'a> {
    pub team: &'a Team,
    pub optimizer: &'a AnyAdam,
    pub local: &'a [GradientSum<'a>],
    /// By rank, then by variable.
    pub presence: Vec<Vec<Presence>>,
}

impl Reduction<'_> {
    /// For each variable the sum over the ranks, or this rank's rows of it if it is sharded.
    pub fn sums(&self) -> Result<Vec<GradientSum<'static>>> {
        let variables = self.optimizer.variables();
        let (mut dense, mut sparse) = (Vec::new(), Vec::new());
        for (at, variable) in variables.iter().enumerate() {
            let any =
                |wanted: fn(Presence) -> bool| self.presence.iter().any(|own| wanted(own[at]));
            if any(|own| own != Presence::Absent) {
                let is_dense = variable.shard().is_some() || any(|own| own == Presence::Dense);
                if is_dense { &mut dense } else { &mut sparse }.push(at);
            }
        }
        let mut sums: Vec<_> = variables.iter().map(|_| GradientSum::default()).collect();
        for bucket in buckets(&dense, |&at| self.grid(at).len()) {
            let own = self.sum_own_rows(bucket)?;
            for (&at, sum) in bucket.iter().zip(self.gather_replicated(bucket, own)?) {
                sums[at].packed.push(sum);
            }
        }
        for at in sparse {
            sums[at].rows = Some(self.sum_sparse(at)?);
        }
        Ok(sums)
    }

    fn grid(&self, at: usize) -> Grid {
        self.optimizer.variables()[at].whole_grid()
    }

    /// What is trained in full precision also travels in it.
    fn encoding(&self, at: usize) -> Encoding {
        let low_bit = self.optimizer.variables()[at].is_low_bit(self.optimizer.level());
        if low_bit { Encoding::ScaledE4m3 } else { Encoding::F32 }
    }

    /// The ranks take turns at the parts of what is not sharded, so that one does not sum every vector.
    fn rank_of_part(&self, at: usize, part: usize) -> usize {
        if self.optimizer.variables()[at].shard().is_some() {
            part
        } else {
            (part + at) % self.team.size
        }
    }

    /// Each part's rank and rows, in the order of the rows.
    fn parts(&self, at: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..self.team.size).map(move |part| {
            (self.rank_of_part(at, part), self.team.part(self.grid(at).rows, part))
        })
    }

    fn summed(
        &self,
        at: usize,
        terms: &GradientSum,
        grid: Grid,
        stage: &str,
    ) -> Result<Arc<Array>> {
        let optimizer = self.optimizer;
        let path = [optimizer.options().seed, optimizer.applied_steps(), self.team.rank as u64];
        let root = optimizer.variables()[at].noise().named(stage);
        terms.summed(
            grid,
            &self.team.device,
            self.encoding(at),
            path.into_iter().fold(root, NoiseKey::child),
        )
    }

    fn sum_own_rows(&self, bucket: &[usize]) -> Result<Vec<Arc<Array>>> {
        let mut outgoing = vec![Vec::new(); self.team.size];
        for &at in bucket.iter().filter(|&&at| !self.local[at].is_empty()) {
            let own = self.summed(at, &self.local[at], self.grid(at), "sent")?;
            for (rank, rows) in self.parts(at) {
                outgoing[rank].extend(own.parts(rows)?);
            }
        }
        let mut incoming = self.team.scatter(&outgoing)?;
        drop(outgoing);
        let mut sums = Vec::new();
        for &at in bucket {
            let rows =
                self.parts(at).find(|(rank, _)| *rank == self.team.rank).unwrap_or_default().1;
            let (grid, mut terms) =
                (Grid { rows: rows.len(), ..self.grid(at) }, GradientSum::default());
            for (reader, presence) in incoming.iter_mut().zip(&self.presence) {
                if presence[at] != Presence::Absent {
                    terms.packed.push(Arc::new(reader.array(self.encoding(at), grid)?));
                }
            }
            sums.push(self.summed(at, &terms, grid, "summed")?);
        }
        message::finish(incoming).map(|()| sums)
    }

    /// Replaces the sum of this rank's rows by that of all rows, for each weight that is not sharded.
    fn gather_replicated(
        &self,
        bucket: &[usize],
        mut sums: Vec<Arc<Array>>,
    ) -> Result<Vec<Arc<Array>>> {
        let is_replicated =
            |(at, _): &(&usize, _)| self.optimizer.variables()[**at].shard().is_none();
        let replicated: Vec<_> = bucket.iter().zip(&mut sums).filter(is_replicated).collect();
        if replicated.is_empty() {
            return Ok(sums);
        }
        let mut outgoing = Vec::new();
        for (_, own) in &replicated {
            outgoing.extend(own.parts(0..own.grid().rows)?);
        }
        let mut incoming = self.team.all_gather(&outgoing)?;
        for (&at, sum) in replicated {
            let (encoding, grid) = (self.encoding(at), self.grid(at));
            let mut pieces: Vec<Vec<Tensor>> =
                Array::part_layouts(encoding, grid).map(|_| Vec::new()).collect();
            for (rank, rows) in self.parts(at) {
                let parts = incoming[rank].parts(encoding, Grid { rows: rows.len(), ..grid })?;
                pieces.iter_mut().zip(parts).for_each(|(pieces, part)| pieces.push(part));
            }
            let whole = pieces.into_iter().map(stacked).collect::<Result<Vec<_>>>()?;
            *sum = Arc::new(Array::from_parts(encoding, grid, &whole)?);
        }
        message::finish(incoming).map(|()| sums)
    }

    fn sum_sparse(&self, at: usize) -> Result<SparseRows> {
        let (encoding, grid) = (self.encoding(at), self.grid(at));
        let mut outgoing = Vec::new();
        if let Some(rows) = &self.local[at].rows {
            let [indices, values] = rows.tensors(grid)?;
            outgoing.push(indices);
            outgoing.extend(Array::encoded(&values, encoding)?.parts(0..rows.count())?);
        }
        let mut incoming = self.team.all_gather(&outgoing)?;
        let (mut indices, mut values) = (Vec::new(), Vec::new());
        for (reader, presence) in incoming.iter_mut().zip(&self.presence) {
            if let Presence::Rows(rows) = presence[at] {
                indices.push(reader.tensor(DType::I64, &[rows])?);
                values.push(
                    reader.array(encoding, Grid { rows, ..grid })?.decoded(&[rows, grid.cols])?,
                );
            }
        }
        message::finish(incoming)?;
        SparseRows::summing(&stacked(indices)?, &stacked(values)?, grid)
    }
}
