//! One file from all the ranks. Rank 0 writes it, and asks the others for their rows of one tensor
//! at a time.

use std::path::Path;

use candle_core::Tensor;

use super::message::out_of_step;
use super::team::{Purpose, Team, bytes_of};
use crate::backend::{HOST, tensors};
use crate::error::{Error, Result};
use crate::file::{Entry, NewFile, Sink};

impl Team {
    pub(super) fn write_together(&self, file: Result<NewFile>, path: &Path) -> Result<()> {
        let (NewFile { metadata, entries, checksum }, all) =
            self.meet_with(Purpose::Write, file, |file| bytes_of([file.entries.len() as u64]))?;
        if all.iter().any(|count| *count != all[0]) {
            return Err(out_of_step());
        }
        if self.rank > 0 {
            return self.serve(&entries);
        }
        let whole = entries.iter().enumerate().map(|(index, own)| Entry {
            name: own.name.clone(),
            dtype: own.dtype,
            dims: own.dims.clone(),
            produce: Box::new(move |sink: Sink| match own.is_shard {
                true => self.request(index, own, sink),
                false => (own.produce)(sink),
            }),
            is_shard: false,
        });
        let written =
            NewFile { metadata, entries: whole.collect(), checksum }.write_atomically(path);
        match written {
            // The others have heard of this one, and no longer listen.
            Err(error @ (Error::RankFailed { .. } | Error::Communication { .. })) => Err(error),
            written => self.meet(Purpose::WriteNext, written.map(|()| Vec::new())).map(drop),
        }
    }

    fn request(&self, index: usize, own: &Entry, sink: Sink) -> Result<()> {
        self.meet(Purpose::WriteNext, Ok(bytes_of([index as u64])))?;
        let others = self.send_rows(Ok(Vec::new()))?;
        (own.produce)(sink)?;
        others[1..].iter().try_for_each(|rows| tensors::with_bytes(rows, &mut *sink)?)
    }

    /// Answers rank 0 until it names no further entry.
    fn serve(&self, entries: &[Entry]) -> Result<()> {
        loop {
            let request = self.meet(Purpose::WriteNext, Ok(Vec::new()))?.swap_remove(0);
            let Ok(index) = request.try_into().map(u64::from_le_bytes) else { return Ok(()) };
            let mut rows = Vec::new();
            let entry = entries.get(index as usize).ok_or_else(out_of_step);
            let produced = entry.and_then(|entry| {
                (entry.produce)(&mut |bytes| {
                    rows.extend_from_slice(bytes);
                    Ok(())
                })
            });
            self.send_rows(produced.map(|()| rows))?;
        }
    }

    /// Sends `rows` to rank 0, which gets every rank's.
    fn send_rows(&self, rows: Result<Vec<u8>>) -> Result<Vec<Tensor>> {
        let (rows, _) = self.meet_with(Purpose::Write, rows, |_| Vec::new())?;
        let mut outgoing = vec![Tensor::new(Vec::<u8>::new(), &HOST)?; self.size];
        outgoing[0] = Tensor::new(rows, &HOST)?;
        self.collective.exchange(&outgoing)
    }
}
