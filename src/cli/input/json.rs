//! JSON Lines, or a JSON array, of records.

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::Value;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::text::Text;
use super::{Body, MAX_RECORD_BYTES, Record, too_large};

pub fn parse(source: &str) -> Result<Value> {
    serde_json::from_str(source).map_err(|error| anyhow!(cause(&error)))
}

fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    if text.starts_with("recursion") {
        return "the record is nested more than 127 levels deep".to_owned();
    }
    format!("invalid JSON: {}", text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause))
}

/// Whether `text` starts as records do.
pub fn opens(text: &str) -> bool {
    let start = text.trim_start();
    let first = start.strip_prefix('[').unwrap_or(start).trim_start();
    first.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

pub fn records(mut text: Text) -> Result<impl Iterator<Item = Result<Record>>> {
    let is_array = text.next_visible()? == Some('[');
    let mut opener = '[';
    Ok(std::iter::from_fn(move || {
        let next = if is_array { element(&mut text, opener) } else { line(&mut text) };
        opener = ',';
        next.transpose()
    })
    .fuse())
}

/// The record that `text` starts with. A bad one is not passed.
fn value(text: &mut Text) -> Result<Record> {
    let line = text.line();
    loop {
        let parsed = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text.rest()));
        match parsed.map(|raw| raw.get().to_owned()) {
            Ok(source) if source.len() > MAX_RECORD_BYTES => break,
            Ok(source) => {
                text.pass(source.len());
                return Ok(Record { line, bytes: source.len(), body: Body::Json(source) });
            }
            // A number that is cut short is called invalid, and not unfinished.
            Err(error) if !error.is_eof() && !text.rest().ends_with(['-', '+', '.', 'e', 'E']) => {
                let place = text.rest().lines().nth(error.line().saturating_sub(1));
                let place = place.and_then(|own| own.get(error.column().saturating_sub(1)..));
                // Python writes these.
                if place.is_some_and(|own| own.starts_with("NaN") || own.starts_with("Infinity")) {
                    return Ok(Record::bad(line, "JSON has no NaN or Infinity: write null"));
                }
                return Ok(Record::bad(line, cause(&error)));
            }
            Err(_) if text.rest().len() > MAX_RECORD_BYTES => break,
            Err(error) if !text.grow()? => return Ok(Record::bad(line, cause(&error))),
            Err(_) => {}
        }
    }
    Ok(Record::bad(line, too_large()))
}

/// After a bad record, reading goes on at the next line that opens one.
fn line(text: &mut Text) -> Result<Option<Record>> {
    if text.next_visible()?.is_none() {
        return Ok(None);
    }
    let record = value(text)?;
    if matches!(record.body, Body::Bad(_)) {
        while !text.rest().contains("\n{") {
            text.pass(text.rest().strip_suffix('\n').unwrap_or(text.rest()).len());
            if !text.grow()? {
                break;
            }
        }
        text.pass(text.rest().find("\n{").unwrap_or(0));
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
