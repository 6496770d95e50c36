use std::io::{BufWriter, Write};
use std::path::Path;

use candle_core::{DType, Tensor};
use safetensors::{Dtype, View};
use serde_json::json;

use super::replace::Replacement;
use super::{CHECKSUM, check_range};
use crate::backend::tensors;
use crate::error::{Error, Result};

const METADATA: &str = "__metadata__";

/// Takes the next bytes of a tensor.
pub(crate) type Sink<'s> = &'s mut dyn FnMut(&[u8]) -> Result<()>;

/// A tensor whose bytes are produced when its turn comes.
pub(crate) struct Entry<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub dims: Vec<usize>,
    pub produce: Box<dyn Fn(Sink) -> Result<()> + 'a>,
    /// Whether `produce` gives only this rank's rows.
    pub is_shard: bool,
}

impl<'a> Entry<'a> {
    /// `tensor` converted to `dtype`, a chunk at a time.
    pub fn tensor(name: String, tensor: &Tensor, dtype: DType) -> Self {
        let (label, tensor, dims) = (name.clone(), tensor.clone(), tensor.dims().to_vec());
        let produce = move |sink: Sink| {
            tensors::chunks(&tensor)?.try_for_each(|chunk| {
                let chunk = chunk?;
                check_range(&label, &chunk, dtype)?;
                sink(&tensors::converted(&chunk, dtype)?.data())
            })
        };
        Self { name, dtype: dtype.into(), dims, produce: Box::new(produce), is_shard: false }
    }

    /// A tensor of `dims` that `read` gives when its turn comes, converted to `dtype`.
    pub fn read_later(
        name: String,
        dims: Vec<usize>,
        dtype: DType,
        read: impl Fn() -> Result<Tensor> + 'a,
    ) -> Self {
        let label = name.clone();
        let produce =
            move |sink: Sink| (Self::tensor(label.clone(), &read()?, dtype).produce)(sink);
        Self { name, dtype: dtype.into(), dims, produce: Box::new(produce), is_shard: false }
    }

    fn require_readable(&self) -> Result<()> {
        if self.name == METADATA {
            return Err(Error::mismatch(
                METADATA,
                "is a name that safetensors reserves: rename the variable",
            ));
        }
        if matches!(self.dtype, Dtype::F4 | Dtype::F6_E2M3 | Dtype::F6_E3M2 | Dtype::F8_E8M0) {
            return Err(Error::mismatch(
                &self.name,
                format!("is {}, which candle cannot write", self.dtype),
            ));
        }
        Ok(())
    }
}

/// A safetensors file that is yet to be written.
pub(crate) struct NewFile<'a> {
    pub metadata: Vec<(&'static str, String)>,
    pub entries: Vec<Entry<'a>>,
    pub checksum: bool,
}

fn header(metadata: &[(&str, String)], entries: &[Entry], checksum: bool) -> Vec<u8> {
    let metadata: serde_json::Map<_, _> =
        metadata.iter().map(|(key, value)| (key.to_string(), json!(value))).collect();
    let mut header = json!({ METADATA: metadata });
    let layouts = entries.iter().map(|entry| (entry.name.as_str(), entry.dtype, &entry.dims[..]));
    let mut start = 0;
    for (name, dtype, dims) in layouts.chain(checksum.then_some((CHECKSUM, Dtype::U8, &[4][..]))) {
        let end = start + dims.iter().product::<usize>() * dtype.bitsize() / 8;
        header[name] = json!({ "dtype": dtype, "shape": dims, "data_offsets": [start, end] });
        start = end;
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

impl<'a> NewFile<'a> {
    /// A file for other programs to read. transformers refuses one that does not name a framework.
    pub fn of_weights(entries: Vec<Entry<'a>>) -> Self {
        Self { metadata: vec![("format", "pt".to_owned())], entries, checksum: false }
    }

    /// Writes the file so that `path` always holds either its old contents or all the new.
    pub fn write_atomically(self, path: &Path) -> Result<()> {
        let Self { metadata, mut entries, checksum } = self;
        // Widest first keeps every tensor aligned.
        entries.sort_by(|a, b| {
            b.dtype.bitsize().cmp(&a.dtype.bitsize()).then_with(|| a.name.cmp(&b.name))
        });
        entries.iter().try_for_each(Entry::require_readable)?;
        let io = Error::io(path);
        let replacement = Replacement::begin(path).map_err(&io)?;
        let (mut out, mut hasher) = (BufWriter::new(&replacement.file), crc32fast::Hasher::new());
        let mut sink = |bytes: &[u8]| {
            if checksum {
                hasher.update(bytes);
            }
            out.write_all(bytes).map_err(&io)
        };
        sink(&header(&metadata, &entries, checksum))?;
        entries.iter().try_for_each(|entry| (entry.produce)(&mut sink))?;
        if checksum {
            out.write_all(&hasher.finalize().to_le_bytes()).map_err(&io)?;
        }
        out.into_inner().map_err(|error| io(error.into_error()))?;
        replacement.publish().map_err(&io)
    }
}
