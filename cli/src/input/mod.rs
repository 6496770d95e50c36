//! Users' data files, as plain text or as records. Nothing here holds a whole file.

mod json;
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
use text::Text;

pub const MAX_RECORD_BYTES: usize = 16 << 20;

/// How a reader knows its tables.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// Says whether these names, of a table's row, include the columns that it needs.
    pub is_header: &'a dyn Fn(&[String]) -> bool,
    /// What to tell the user of a table that lacks them.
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

    /// A map, which keeps the order of its keys.
    pub fn fields(&self) -> Result<Value> {
        let fields = match &self.body {
            Body::Json(source) => parse_json(source)?,
            Body::Fields(fields) => fields.clone(),
            Body::Bad(cause) => bail!("{cause}"),
        };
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
        let records = parquet::rows(bytes.into_inner()).with_context(cannot_read)?;
        return Ok(Contents::Records { format: "Parquet", records: Box::new(records) });
    }
    let text = if start.starts_with(b"\x1F\x8B") {
        Text::new(flate2::bufread::MultiGzDecoder::new(bytes))
    } else {
        Text::new(bytes)
    };
    recognize(text, &extension(path), wanted).map_err(|error| anyhow!("{}:{error}", path.display()))
}

/// In lower case, and from under any `.gz`.
fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// An error starts with its line number.
pub fn recognize(mut text: Text, extension: &str, wanted: Wanted) -> Result<Contents> {
    text.grow()?;
    if matches!(extension, "json" | "jsonl" | "ndjson") || json::opens(text.rest()) {
        return Ok(Contents::Records { format: "JSON", records: Box::new(json::records(text)?) });
    }
    Ok(match table::Header::find(text.rest(), extension, wanted)? {
        Some(header) => {
            Contents::Records { format: header.format(), records: Box::new(header.records(text)) }
        }
        None => Contents::Text(text),
    })
}

/// `path` itself, or the data files under it, in the order of their names.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    collect(path, 0, &mut found)?;
    ensure!(!found.is_empty(), "{} has no data files", path.display());
    let of_split = |names: &[&str]| {
        found.iter().find(|file| {
            let within = file.strip_prefix(path).unwrap_or(file).to_string_lossy().to_lowercase();
            within.split(|c: char| !c.is_alphabetic()).any(|word| names.contains(&word))
        })
    };
    if let (Some(train), Some(test)) =
        (of_split(&["train"]), of_split(&["test", "validation", "valid", "val", "dev", "eval"]))
        && train != test
    {
        bail!(
            "{} holds several splits, such as {} and {}: name the files of one",
            path.display(),
            train.display(),
            test.display()
        );
    }
    Ok(found)
}

fn collect(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    // What describes a data set, or what a desktop leaves in a folder.
    const NOT_DATA: [&str; 7] =
        [".", "readme.", "license.", "dataset_info", "__macosx", "thumbs.db", "desktop.ini"];
    ensure!(depth < 16, "{} is more than 16 folders deep", folder.display());
    let listed = fs::read_dir(folder).and_then(|all| all.map(|own| Ok(own?.path())).collect());
    let mut paths: Vec<PathBuf> =
        listed.with_context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase() + ".";
        let is_output = path.join("run.json").exists() && path.join("metrics.jsonl").exists();
        if is_output || NOT_DATA.iter().any(|start| name.starts_with(start)) {
            continue;
        }
        if path.is_dir() { collect(&path, depth + 1, found)? } else { found.push(path) }
    }
    Ok(())
}
