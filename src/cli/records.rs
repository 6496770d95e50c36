//! JSON Lines, or a JSON array, of records.

use anyhow::{Result, anyhow, bail};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

pub const MAX_RECORD_BYTES: usize = 16 << 20;

pub struct Record<'a> {
    pub line: usize,
    pub source: &'a str,
}

impl Record<'_> {
    /// serde_json refuses more than 127 levels of nesting.
    pub fn fields(&self) -> Result<Map<String, Value>> {
        match serde_json::from_str(self.source) {
            Ok(Value::Object(fields)) => Ok(fields),
            Ok(_) => bail!("a record must be a JSON object"),
            Err(error) if cause(&error).starts_with("recursion") => {
                bail!("the record is nested more than 127 levels deep")
            }
            Err(error) => bail!("invalid JSON: {}", cause(&error)),
        }
    }
}

fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause).to_owned()
}

/// Whether the file's extension, or else its start, says that it holds records.
pub fn is_json(extension: &str, text: &str) -> bool {
    let opens =
        |text: &str| text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    let start = text.trim_start();
    matches!(extension, "json" | "jsonl" | "ndjson")
        || opens(start.strip_prefix('[').unwrap_or(start).trim_start())
}

/// Finds the records without building them. An error starts with its line number.
pub fn split(text: &str) -> Result<Vec<Record<'_>>> {
    let invalid =
        |line: usize, error: serde_json::Error| anyhow!("{line}: invalid JSON: {}", cause(&error));
    let mut values: Vec<&RawValue> = Vec::new();
    if text.trim_start().starts_with('[') {
        values = serde_json::from_str(text).map_err(|error| invalid(error.line(), error))?;
    } else {
        let mut stream = Deserializer::from_str(text).into_iter();
        loop {
            let start = text.len() - text[stream.byte_offset()..].trim_start().len();
            let Some(value) = stream.next() else { break };
            values.push(
                value.map_err(|error| {
                    invalid(crate::cli::text::line_after(&text[..start]), error)
                })?,
            );
        }
    }
    let (mut line, mut counted) = (1, 0);
    let record = |value: &'_ RawValue| {
        let (start, len) = (value.get().as_ptr().addr() - text.as_ptr().addr(), value.get().len());
        line +=
            crate::cli::text::line_after(&text[std::mem::replace(&mut counted, start)..start]) - 1;
        if len > MAX_RECORD_BYTES {
            bail!(
                "{line}: the record has {len} bytes, and the limit is {} MiB",
                MAX_RECORD_BYTES >> 20
            );
        }
        Ok(Record { line, source: &text[start..start + len] })
    };
    values.into_iter().map(record).collect()
}
