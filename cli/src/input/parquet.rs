//! The rows of a Parquet file.

use std::fs::File;
use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow};
use minijinja::Value;
use parquet::file::reader::SerializedFileReader;
use parquet::record::{Field, Row};

use super::{Body, MAX_RECORD_BYTES, Record, too_large};

pub fn rows(file: File) -> Result<impl Iterator<Item = Result<Record>>> {
    let mut rows = guarded(|| SerializedFileReader::new(file).map(IntoIterator::into_iter))?;
    Ok((1..).map_while(move |line| {
        let row = guarded(|| rows.next().transpose()).transpose()?;
        Some(row.map(|row| record(&row, line)).map_err(|error| anyhow!("{line}: {error}")))
    }))
}

/// The reader panics on some damaged files, and on types that it lacks.
fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let cause = match chillpill::catch_never_backtrace(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.payload_as_string().unwrap_or_default().to_owned(),
    };
    Err(anyhow!("the Parquet file is damaged, or has a type that cannot be read: {cause}"))
}

fn record(row: &Row, line: usize) -> Record {
    let mut bytes = 0;
    let columns = row.get_column_iter();
    let fields = columns.map(|(name, field)| (name.as_str(), value(field, &mut bytes))).collect();
    if bytes > MAX_RECORD_BYTES {
        return Record::bad(line, too_large());
    }
    Record { line, bytes, body: Body::Fields(fields) }
}

/// Adds the text's length to `bytes`.
fn value(field: &Field, bytes: &mut usize) -> Value {
    let mut text = |text: &str| {
        *bytes += text.len();
        Value::from(text)
    };
    match field {
        Field::Null => ().into(),
        Field::Bool(value) => (*value).into(),
        Field::Byte(value) => (*value).into(),
        Field::Short(value) => (*value).into(),
        Field::Int(value) => (*value).into(),
        Field::Long(value) => (*value).into(),
        Field::UByte(value) => (*value).into(),
        Field::UShort(value) => (*value).into(),
        Field::UInt(value) => (*value).into(),
        Field::ULong(value) => (*value).into(),
        Field::Float(value) => (*value).into(),
        Field::Double(value) => (*value).into(),
        Field::Str(value) => text(value),
        // Older writers store strings without saying so.
        Field::Bytes(value) => value.as_utf8().map_or(Value::from_bytes(Vec::new()), text),
        // A column gives every struct all the fields that any has, and fills the others with null.
        Field::Group(row) => (row.get_column_iter())
            .filter(|(_, field)| **field != Field::Null)
            .map(|(name, field)| (name.as_str(), value(field, bytes)))
            .collect(),
        Field::ListInternal(list) => list.elements().iter().map(|own| value(own, bytes)).collect(),
        Field::MapInternal(map) => {
            map.entries().iter().map(|(key, own)| (value(key, bytes), value(own, bytes))).collect()
        }
        // Dates, times and decimals, which no layout reads.
        _ => Value::from_bytes(Vec::new()),
    }
}
