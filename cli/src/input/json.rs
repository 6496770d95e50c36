//! JSON Lines, or a JSON array, of records.

use std::io::ErrorKind;

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::Value;
use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::text::Text;
use super::{Body, MAX_RECORD_BYTES, Record, too_large};

pub fn parse(source: &str) -> Result<Value> {
    serde_json::from_str(source).map_err(|error| anyhow!(invalid(&error)))
}

fn invalid(error: &serde_json::Error) -> String {
    format!("invalid JSON: {error} of the record")
}

/// Whether `text` starts as records do.
pub fn opens(text: &str) -> bool {
    let start = text.trim_start();
    let first = start.strip_prefix('[').unwrap_or(start).trim_start();
    first.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

pub fn records(mut text: Text, is_strict: bool) -> Result<impl Iterator<Item = Result<Record>>> {
    let is_array = text.next_visible()? == Some('[');
    let mut opener = '[';
    Ok(std::iter::from_fn(move || {
        let next = if is_array { element(&mut text, opener) } else { line(&mut text, is_strict) };
        opener = ',';
        next.transpose()
    })
    .fuse())
}

/// The record that `text` starts with. A bad one is not passed.
fn value(text: &mut Text) -> Result<Record> {
    let line = text.line();
    let mut values = Deserializer::from_reader(&mut *text).into_iter::<IgnoredAny>();
    let (parsed, bytes) = (values.next().transpose(), values.byte_offset());
    let last_read = text.rewind().saturating_sub(1);
    let last_read = text.rest().floor_char_boundary(last_read);
    Ok(match parsed {
        Ok(None) => Record::bad(line, "invalid JSON: the file ends where a record should be"),
        Ok(_) if bytes > MAX_RECORD_BYTES => Record::bad(line, too_large()),
        Ok(_) => {
            let body = Body::Json(text.rest()[..bytes].to_owned());
            text.pass(bytes);
            Record { line, bytes, body }
        }
        Err(error) if error.io_error_kind() == Some(ErrorKind::FileTooLarge) => {
            Record::bad(line, too_large())
        }
        Err(error) if error.is_io() => return Err(std::io::Error::from(error).into()),
        // Python writes these.
        Err(_)
            if ["NaN", "Infinity"]
                .iter()
                .any(|word| text.rest()[last_read..].starts_with(word)) =>
        {
            Record::bad(line, "JSON has no NaN or Infinity: write null")
        }
        Err(error) => Record::bad(line, invalid(&error)),
    })
}

/// After a bad record, reading goes on at the next line. If the record is spread over lines, or the reading is
/// not strict, it goes on at the next line that starts with a brace.
fn line(text: &mut Text, is_strict: bool) -> Result<Option<Record>> {
    if text.next_visible()?.is_none() {
        return Ok(None);
    }
    let record = value(text)?;
    if matches!(record.body, Body::Bad(_)) {
        let is_spread = text.rest().split_once('\n').is_some_and(|(first, _)| first.trim() == "{");
        let next = if is_strict && !is_spread { "\n" } else { "\n{" };
        while !text.rest().contains(next) {
            text.pass(text.rest().strip_suffix('\n').unwrap_or(text.rest()).len());
            if !text.grow()? {
                break;
            }
        }
        text.pass(text.rest().find(next).unwrap_or(0));
    }
    Ok(Some(record))
}

/// The element of an array that follows `opener`.
fn element(text: &mut Text, opener: char) -> Result<Option<Record>> {
    if text.next_visible()? == Some(opener) {
        text.pass(1);
    } else {
        let is_closed = text.rest().starts_with(']');
        ensure!(is_closed, "{}: invalid JSON: expected `,` or `]`", text.line());
    }
    if text.next_visible()? == Some(']') {
        text.pass(1);
        ensure!(
            text.next_visible()?.is_none(),
            "{}: invalid JSON: more follows the array",
            text.line()
        );
        return Ok(None);
    }
    match value(text)? {
        Record { line, body: Body::Bad(cause), .. } => bail!("{line}: {cause}"),
        record => Ok(Some(record)),
    }
}
