//! The rows of a Parquet file.

use std::fs::File;
use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow};
use chrono::{DateTime, Timelike};
use minijinja::Value;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};

use super::{Body, MAX_RECORD_BYTES, Record, Wanted, parse_json, too_large};

/// Only the columns that are `wanted` are read. The others have a value that is no text.
pub fn rows(file: File, wanted: Wanted) -> Result<impl Iterator<Item = Result<Record>> + use<>> {
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let schema = reader.metadata().file_metadata().schema().clone();
    let (read, unread): (Vec<TypePtr>, Vec<_>) =
        schema.get_fields().iter().cloned().partition(|column| (wanted.is_column)(column.name()));
    let mut rows = guarded(|| {
        let projection = Type::group_type_builder(schema.name()).with_fields(read).build()?;
        RowIter::from_file_into(Box::new(reader)).project(Some(projection))
    })?;
    let is_strict = wanted.is_strict;
    Ok((1..).map_while(move |line| {
        let row = guarded(|| rows.next().transpose()).transpose()?;
        let record = |row| {
            Converter { is_strict, bytes: 0, fault: None }.record(&row, &schema, &unread, line)
        };
        Some(row.map(record).map_err(|error| anyhow!("{line}: {error}")))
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

fn children(parent: Option<&Type>) -> &[TypePtr] {
    parent.filter(|parent| parent.is_group()).map_or(&[], Type::get_fields)
}

fn child<'a>(parent: Option<&'a Type>, name: &str) -> Option<&'a Type> {
    children(parent).iter().find(|child| child.name() == name).map(|child| &**child)
}

/// A list holds a repeated group, which holds the element. Older writers leave out either level.
fn element(list: Option<&Type>) -> Option<&Type> {
    if list?.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = children(list).first()?;
    match children(Some(repeated)) {
        [only] if repeated.name() != "array" && !repeated.name().ends_with("_tuple") => Some(only),
        _ => Some(repeated),
    }
}

fn not_text() -> Value {
    Value::from_bytes(vec![0xFF])
}

struct Converter {
    /// Otherwise a value of a type that JSON lacks is left empty, and a column of JSON stays a string.
    is_strict: bool,
    /// Of all the text so far.
    bytes: usize,
    fault: Option<String>,
}

impl Converter {
    fn record(mut self, row: &Row, schema: &Type, unread: &[TypePtr], line: usize) -> Record {
        let read = (row.get_column_iter()).map(|(name, field)| {
            (name.as_str(), self.value(field, child(Some(schema), name), true))
        });
        let fields = read.chain(unread.iter().map(|column| (column.name(), not_text()))).collect();
        match self.fault {
            _ if self.bytes > MAX_RECORD_BYTES => Record::bad(line, too_large()),
            Some(fault) => Record::bad(line, fault),
            None => Record { line, bytes: self.bytes, body: Body::Fields(fields) },
        }
    }

    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len();
        text.into()
    }

    /// Where `is_text`, a number in a column of JSON keeps its spelling.
    fn value(&mut self, field: &Field, of: Option<&Type>, is_text: bool) -> Value {
        let logical =
            of.and_then(|of| of.get_basic_info().logical_type_ref()).filter(|_| self.is_strict);
        if let Some(text) = self.is_strict.then(|| spelt(field, logical)).flatten() {
            return self.text(&text);
        }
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
            Field::Float16(value) if self.is_strict => value.to_f32().into(),
            Field::Float(value) => (*value).into(),
            Field::Double(value) => (*value).into(),
            Field::Str(source) if logical == Some(&LogicalType::Json) => {
                let text = self.text(source);
                match parse_json(source) {
                    Ok(number) if is_text && number.is_number() => text,
                    Ok(parsed) => parsed,
                    Err(error) => self.refuse(of, &error.to_string()),
                }
            }
            Field::Str(value) => self.text(value),
            // Older writers store strings without saying so.
            Field::Bytes(value) if value.as_utf8().is_ok() => {
                self.text(value.as_utf8().unwrap_or_default())
            }
            // A column gives every struct all the fields that any has, and fills the others with null.
            Field::Group(row) => (row.get_column_iter())
                .filter(|(_, field)| **field != Field::Null)
                .map(|(name, field)| {
                    (name.as_str(), self.value(field, child(of, name), name == "content"))
                })
                .collect(),
            Field::ListInternal(list) => {
                list.elements().iter().map(|item| self.value(item, element(of), false)).collect()
            }
            Field::MapInternal(map) => {
                let pair = children(children(of).first().map(|pair| &**pair));
                let [of_key, of_value] = [0, 1].map(|index| pair.get(index).map(|part| &**part));
                let entry = |(key, value): &(Field, Field)| {
                    (self.value(key, of_key, false), self.value(value, of_value, false))
                };
                map.entries().iter().map(entry).collect()
            }
            _ if self.is_strict => self.refuse(of, "bytes that are not text"),
            _ => Value::from_bytes(Vec::new()),
        }
    }

    fn refuse(&mut self, of: Option<&Type>, found: &str) -> Value {
        self.fault
            .get_or_insert_with(|| format!("`{}` has {found}", of.map_or("a column", Type::name)));
        not_text()
    }
}

/// A date, a time, a decimal or a UUID, as Python's `str` writes it.
fn spelt(field: &Field, logical: Option<&LogicalType>) -> Option<String> {
    const MILLI: i64 = 1000;
    const MICRO: i64 = 1_000_000;
    let (date, time, both) = ("%Y-%m-%d", "%H:%M:%S", "%Y-%m-%d %H:%M:%S");
    let per_second = |unit: &TimeUnit| match unit {
        TimeUnit::MILLIS => MILLI,
        TimeUnit::MICROS => MICRO,
        TimeUnit::NANOS => MILLI * MICRO,
    };
    let (count, per_second, format) = match (field, logical) {
        (Field::Decimal(_), _) => return Some(field.to_string().trim_end_matches('.').to_owned()),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) => {
            let digits = format!("{:032x}", u128::from_be_bytes(bytes.data().try_into().ok()?));
            return Some([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"));
        }
        (Field::Date(days), _) => (i64::from(*days) * 86_400, 1, date),
        (Field::TimeMillis(count), _) => ((*count).into(), MILLI, time),
        (Field::TimeMicros(count), _) => (*count, MICRO, time),
        (Field::TimestampMillis(count), _) => (*count, MILLI, both),
        (Field::TimestampMicros(count), _) => (*count, MICRO, both),
        (Field::Int(count), Some(LogicalType::Time(of))) => {
            ((*count).into(), per_second(&of.unit), time)
        }
        (Field::Long(count), Some(LogicalType::Time(of))) => (*count, per_second(&of.unit), time),
        (Field::Long(count), Some(LogicalType::Timestamp(of))) => {
            (*count, per_second(&of.unit), both)
        }
        _ => return None,
    };
    let nanoseconds = count.rem_euclid(per_second) * (MILLI * MICRO / per_second);
    let moment = DateTime::from_timestamp(count.div_euclid(per_second), nanoseconds as u32)?;
    let fraction = match moment.nanosecond() {
        0 => "",
        part if part.is_multiple_of(1000) => "%.6f",
        _ => "%.9f",
    };
    let is_utc = matches!(logical, Some(LogicalType::Timestamp(of)) if of.is_adjusted_to_u_t_c);
    Some(
        moment
            .format(&format!("{format}{fraction}{}", if is_utc { "%:z" } else { "" }))
            .to_string(),
    )
}
