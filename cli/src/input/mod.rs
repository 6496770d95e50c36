//! Users' data files, as plain text or as records. Nothing here holds a whole file.

mod json;
pub(crate) mod names;
mod parquet;
mod table;
pub mod text;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use json::parse as parse_json;
use minijinja::Value;
use minijinja::value::ValueKind;
use names::extension;
use text::Text;

pub const MAX_RECORD_BYTES: usize = 16 << 20;

/// How a reader knows its tables.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// Says whether these names, of a table's row, include the columns that it needs.
    pub is_header: &'a dyn Fn(&[String]) -> bool,
    /// Says whether it has a use for a column of this name.
    pub is_column: &'a dyn Fn(&str) -> bool,
    /// False only for a run whose format reads files less strictly.
    pub is_strict: bool,
    /// What to tell the user of a table that lacks the columns.
    pub advice: &'a str,
}

pub enum Contents {
    Text(Text),
    /// An error is one that reading cannot go past, and starts with its line number.
    Records {
        format: &'static str,
        records: Box<dyn Iterator<Item = Result<Record>>>,
    },
}

pub struct Record {
    /// Or the row, in a Parquet file.
    pub line: usize,
    pub bytes: usize,
    body: Body,
}

enum Body {
    /// Parsed by whichever thread takes the record.
    Json(String),
    Fields(Value),
    Bad(String),
}

impl Record {
    fn bad(line: usize, cause: impl Into<String>) -> Self {
        Self { line, bytes: 0, body: Body::Bad(cause.into()) }
    }

    pub fn value(&self) -> Result<Value> {
        match &self.body {
            Body::Json(source) => parse_json(source),
            Body::Fields(fields) => Ok(fields.clone()),
            Body::Bad(cause) => bail!("{cause}"),
        }
    }

    /// A map, which keeps the order of its keys.
    pub fn fields(&self) -> Result<Value> {
        let fields = self.value()?;
        ensure!(fields.kind() == ValueKind::Map, "a record must be a JSON object");
        Ok(fields)
    }
}

/// The keys and values of a map.
pub fn entries(map: &Value) -> impl Iterator<Item = (String, Value)> + use<> {
    let pairs = map.as_object().and_then(|object| object.try_iter_pairs());
    pairs.into_iter().flatten().map(|(key, value)| (key.to_string(), value))
}

fn too_large() -> String {
    format!("the record is too large: the limit is {} MiB", MAX_RECORD_BYTES >> 20)
}

/// Opens a file by what it holds. Its name only settles what the contents leave open.
pub fn open(path: &Path, wanted: Wanted) -> Result<Contents> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut bytes = BufReader::new(File::open(path).with_context(cannot_read)?);
    let start = bytes.fill_buf().with_context(cannot_read)?;
    let refused: [(&[u8], &str); 7] = [
        (b"PK\x03\x04", "a zip archive or an Excel workbook"),
        (b"\xD0\xCF\x11\xE0", "an Excel workbook"),
        (b"ARROW1\0", "an Arrow file"),
        (b"\xFF\xFF\xFF\xFF", "an Arrow file"),
        (b"\x28\xB5\x2F\xFD", "a Zstandard archive"),
        (b"\xFD7zXZ", "an xz archive"),
        (b"version https://git-lfs", "a Git LFS pointer, not the data"),
    ];
    if let Some((_, kind)) = refused.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("{} is {kind}: use text, JSON, CSV, TSV or Parquet, or gzip", path.display());
    }
    if start.starts_with(b"PAR1\x15") || extension(path) == "parquet" {
        let records = parquet::rows(bytes.into_inner(), wanted).with_context(cannot_read)?;
        return Ok(Contents::Records { format: "Parquet", records: Box::new(records) });
    }
    let text = if start.starts_with(b"\x1F\x8B") {
        Text::new(flate2::bufread::MultiGzDecoder::new(bytes))
    } else {
        Text::new(bytes)
    };
    recognize(text, &extension(path), wanted).map_err(|error| anyhow!("{}:{error}", path.display()))
}

/// An error starts with its line number.
pub fn recognize(mut text: Text, extension: &str, wanted: Wanted) -> Result<Contents> {
    text.grow()?;
    if matches!(extension, "json" | "jsonl" | "ndjson") || json::opens(text.rest()) {
        let records = Box::new(json::records(text, wanted.is_strict)?);
        return Ok(Contents::Records { format: "JSON", records });
    }
    Ok(match table::Header::find(text.rest(), extension, wanted)? {
        Some(header) => Contents::Records {
            format: header.format(),
            records: Box::new(header.records(text, wanted.is_strict)),
        },
        None => Contents::Text(text),
    })
}

/// What `folder` holds, in the order of the names.
pub(crate) fn listed(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        listed.with_context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}
