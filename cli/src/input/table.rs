//! CSV and TSV files with a header.

use std::io::{ErrorKind, Read};

use anyhow::{Result, anyhow, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};
use minijinja::Value;

use super::text::Text;
use super::{Body, MAX_RECORD_BYTES, Record, Wanted, too_large};
use crate::console::one_line;

/// How far down a header may be, under a title.
const TITLE_ROWS: usize = 10;
const BYTE_ORDER_MARK: char = '\u{FEFF}';

pub struct Header {
    delimiter: u8,
    cells: StringRecord,
    names: Vec<String>,
}

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Whether `raw` spells `cells` by the rules of quoting. The reader takes anything else too, and
/// then drops quotes or joins rows.
fn is_well_quoted(mut raw: &str, cells: &StringRecord) -> bool {
    cells.iter().all(|cell| {
        let rest = if raw.starts_with('"') {
            raw.strip_prefix(&format!("\"{}\"", cell.replace('"', "\"\"")))
        } else {
            raw.strip_prefix(cell)
        };
        rest.inspect(|rest| raw = rest.get(1..).unwrap_or_default()).is_some()
    })
}

/// A cell without the spaces that align it, and without the quotes that those hid from the reader.
fn unpadded(cell: &str) -> String {
    let inner = cell.trim().strip_prefix('"').and_then(|own| own.strip_suffix('"'));
    let inner =
        inner.filter(|own| !cell.starts_with('"') && !own.replace("\"\"", "").contains('"'));
    inner.map_or(cell.trim().to_owned(), |own| own.replace("\"\"", "\""))
}

fn unmarked(cells: &StringRecord) -> StringRecord {
    cells.iter().map(|cell| cell.trim_start_matches(BYTE_ORDER_MARK)).collect()
}

impl Header {
    fn new(delimiter: u8, cells: StringRecord) -> Self {
        let mut names: Vec<String> = Vec::new();
        for name in cells.iter().map(|cell| cell.trim().trim_matches('"')) {
            let is_taken = !name.is_empty() && names.iter().take(256).any(|own| own == name);
            names.push(if is_taken { format!("{name} again") } else { name.to_owned() });
        }
        Self { delimiter, cells, names }
    }

    /// The first row that names the wanted columns, under the delimiter that gives it the most.
    pub fn find(text: &str, extension: &str, wanted: Wanted) -> Result<Option<Self>> {
        let is_named = matches!(extension, "csv" | "tsv");
        let starts = if extension == "tsv" { *b"|;,\t" } else { *b"|;\t," }.map(|delimiter| {
            let rows = reader(text.as_bytes(), delimiter).into_records().map_while(Result::ok);
            Vec::from_iter(rows.take(TITLE_ROWS).map(|cells| Self::new(delimiter, cells)))
        });
        let first = starts.iter().filter_map(|rows| rows.first()).max_by_key(|row| row.names.len());
        let first: String =
            first.map(|row| row.names.join(", ")).unwrap_or_default().chars().take(200).collect();
        let found = starts.into_iter().filter_map(|mut rows| {
            let index = rows.iter().position(|row| (wanted.is_header)(&row.names))?;
            let header = rows.remove(index);
            let is_table = if is_named {
                header.is_under(&rows[..index])
            } else {
                index == 0 && header.heads(&rows)
            };
            is_table.then_some(header)
        });
        match found.max_by_key(|row| row.names.len()) {
            None if is_named => bail!(
                "1: there is no header with known columns; the first row has: {}. {}",
                one_line(&first),
                wanted.advice
            ),
            header => Ok(header),
        }
    }

    /// Whether the rows of `title` are too narrow for one of them to be the real header.
    fn is_under(&self, title: &[Self]) -> bool {
        let filled = |row: &Self| row.names.iter().filter(|name| !name.is_empty()).count();
        title.iter().all(|row| filled(row) < filled(self).max(2))
    }

    /// Whether most of `rows` have its columns. Prose has not, and Markdown starts its rows with `|`.
    fn heads(&self, rows: &[Self]) -> bool {
        let matching = rows.iter().filter(|row| row.names.len() == self.names.len()).count();
        self.names.len() > 1
            && 2 * matching > rows.len()
            && !(self.delimiter == b'|' && self.names[0].is_empty())
    }

    pub fn format(&self) -> &'static str {
        if self.delimiter == b'\t' { "TSV" } else { "CSV" }
    }

    /// The rows under it in `text`.
    pub fn records(mut self, text: Text, is_strict: bool) -> impl Iterator<Item = Result<Record>> {
        let (mut rows, mut is_past_header) = (reader(text, self.delimiter), false);
        let mut next = move || -> Result<Option<Record>> {
            while let Some((raw, cells, line)) = next_row(&mut rows)? {
                if !is_past_header {
                    is_past_header = cells == self.cells;
                } else if is_strict && self.is_respelt_by(&raw, &cells) {
                    // If it is skipped, the rows under it must still be read by its order.
                    self = Self::new(self.delimiter, unmarked(&cells));
                    let cause = "this row is a second header, as when files are joined: pass them to --data apart";
                    return Ok(Some(Record::bad(line, cause)));
                } else if let Some(record) = self.record(&raw, &cells, line, is_strict)? {
                    return Ok(Some(record));
                }
            }
            Ok(None)
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// Whether `cells` are a header too, with a byte-order mark or with the names in other places.
    fn is_respelt_by(&self, raw: &str, cells: &StringRecord) -> bool {
        let plain = |name: &str| name.trim().trim_matches(['"', BYTE_ORDER_MARK]).to_lowercase();
        let named = self.names.iter().filter(|name| !name.is_empty()).take(256);
        // A cell of data is mostly far longer than a name.
        let is_repeated = |name: &&String| {
            cells
                .iter()
                .take(256)
                .any(|cell| cell.len() < name.len() + 32 && plain(cell) == plain(name))
        };
        let (count, repeated) = (named.clone().count(), named.filter(is_repeated).count());
        *cells != self.cells
            && 2 * repeated > count
            && (repeated > 1 || raw.starts_with(BYTE_ORDER_MARK))
    }

    /// `None` for a blank row, and for the header of a file that was appended.
    fn record(
        &self,
        raw: &str,
        cells: &StringRecord,
        line: usize,
        is_strict: bool,
    ) -> Result<Option<Record>> {
        const QUOTE: &str = "a quote is not closed at the end of its cell: \
                             put the cell in quotes, and double those within it";
        let is_blank = |cell: &str| cell.trim().is_empty();
        let bad = |cause: &str| Ok(Some(Record::bad(line, cause)));
        if !is_well_quoted(raw, cells) {
            // There is no telling where such a row was meant to end.
            ensure!(!raw.trim_end().contains('\n'), "{line}: {QUOTE}");
            return bad(QUOTE);
        }
        if cells.iter().all(is_blank) || *cells == self.cells {
            return Ok(None);
        }
        if raw.len() > MAX_RECORD_BYTES {
            return bad(&too_large());
        }
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if !cells.iter().skip(named).all(is_blank) {
            return bad("there are more cells than in the header: quote the text");
        }
        if is_strict && cells.len() < named {
            return bad(&format!(
                "`{}` is missing: the row has fewer cells than the header",
                self.names[named - 1]
            ));
        }
        // Spaces count, as before a completion, unless the header shows that they only align.
        let is_padded = self.cells.iter().any(|cell| cell != cell.trim());
        let cells =
            cells.iter().map(|cell| if is_padded { unpadded(cell) } else { cell.to_owned() });
        let fields = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let fields: Value = fields.map(|(name, cell)| (name.as_str(), cell)).collect();
        Ok(Some(Record { line, bytes: raw.len(), body: Body::Fields(fields) }))
    }
}

/// A row as it is written, its cells, and its line.
fn next_row(rows: &mut Reader<Text>) -> Result<Option<(String, StringRecord, usize)>> {
    let (start, mut cells) = (rows.position().byte(), StringRecord::new());
    let has_row = rows.read_record(&mut cells).map_err(|error| match error.kind() {
        csv::ErrorKind::Io(cause) if cause.kind() == ErrorKind::FileTooLarge => {
            anyhow!("{}: {}, or a quote is not closed", rows.get_ref().line(), too_large())
        }
        _ => anyhow!("{error}"),
    })?;
    let (length, text) = ((rows.position().byte() - start) as usize, rows.get_mut());
    let raw = text.rest()[..length].trim_start_matches('\n').to_owned();
    text.pass(length - raw.len());
    let line = text.line();
    text.pass(raw.len());
    Ok(has_row.then_some((raw, cells, line)))
}
