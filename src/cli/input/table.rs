//! CSV and TSV files with a header.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;
use minijinja::Value;

use super::text::Text;
use super::{Body, MAX_RECORD_BYTES, NO_HEADER, Record, Wanted, too_large};

/// How far down a header may be, under a title.
const TITLE_ROWS: usize = 10;

pub struct Header {
    delimiter: u8,
    cells: StringRecord,
    names: Vec<String>,
    /// In the text.
    end: usize,
}

/// The rows of `text`, each with its end.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (StringRecord, usize)> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Valid text in memory gives no errors.
    std::iter::from_fn(move || {
        let cells = reader.records().next()?.ok()?;
        Some((cells, reader.position().byte() as usize))
    })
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

/// Whether the rows before `top[index]` are too narrow for one of them to be the real header.
fn is_under_title(top: &[Header], index: usize) -> bool {
    let filled = |row: &Header| row.names.iter().filter(|name| !name.is_empty()).count();
    top[..index].iter().all(|row| filled(row) < filled(&top[index]).max(2))
}

/// Whether most rows have the first one's columns. Prose has not, and Markdown starts its rows with `|`.
fn is_regular(top: &[Header]) -> bool {
    let [header, rest @ ..] = top else { return false };
    let matching = rest.iter().filter(|row| row.names.len() == header.names.len()).count();
    let is_markdown = header.delimiter == b'|' && header.names[0].is_empty();
    header.names.len() > 1 && 2 * matching > rest.len() && !is_markdown
}

/// A cell without the spaces that align it, and without the quotes that those hid from the reader.
fn unpadded(cell: &str) -> String {
    let inner = cell.trim().strip_prefix('"').and_then(|own| own.strip_suffix('"'));
    let inner =
        inner.filter(|own| !cell.starts_with('"') && !own.replace("\"\"", "").contains('"'));
    inner.map_or(cell.trim().to_owned(), |own| own.replace("\"\"", "\""))
}

impl Header {
    fn new(delimiter: u8, (cells, end): &(StringRecord, usize)) -> Self {
        let mut names: Vec<String> = Vec::new();
        for name in cells.iter().map(|cell| cell.trim().trim_matches('"')) {
            let is_taken = !name.is_empty() && names.iter().take(256).any(|own| own == name);
            names.push(if is_taken { format!("{name} again") } else { name.to_owned() });
        }
        Self { delimiter, cells: cells.clone(), names, end: *end }
    }

    /// The delimiter is the one that makes a row into the widest header.
    pub fn find(text: &str, extension: &str, wanted: Wanted) -> Result<Option<Self>> {
        let is_named = matches!(extension, "csv" | "tsv");
        let delimiters = if extension == "tsv" { *b"|;,\t" } else { *b"|;\t," };
        let starts = delimiters.map(|own| {
            let top = rows(text, own).take(TITLE_ROWS);
            Vec::from_iter(top.map(|row| Self::new(own, &row)))
        });
        let first = starts.iter().filter_map(|top| top.first()).max_by_key(|row| row.names.len());
        let first = first.map(|row| row.names.join(", ")).unwrap_or_default();
        let found = starts.into_iter().filter_map(|mut top| {
            let index = top.iter().position(|row| (wanted.is_header)(&row.names))?;
            let is_table =
                if is_named { is_under_title(&top, index) } else { index == 0 && is_regular(&top) };
            (is_table || !wanted.is_mistakable).then(|| top.swap_remove(index))
        });
        let header = found.max_by_key(|row| row.names.len());
        if header.is_none() && is_named {
            let first: String = first.chars().take(200).collect();
            bail!("1: {NO_HEADER}; the first row has: {first}");
        }
        Ok(header)
    }

    pub fn format(&self) -> &'static str {
        if self.delimiter == b'\t' { "TSV" } else { "CSV" }
    }

    pub fn rows(self, mut text: Text) -> impl Iterator<Item = Result<Record>> {
        text.pass(self.end);
        let (mut ready, mut goes_on) = (VecDeque::new(), true);
        std::iter::from_fn(move || {
            while ready.is_empty() && goes_on {
                match self.read_on(&mut text, &mut ready) {
                    Ok(more) => goes_on = more,
                    Err(error) => return Some(Err(error)),
                }
            }
            ready.pop_front()
        })
    }

    /// Adds the rows that are whole to `ready`, and says whether the file has more.
    fn read_on(&self, text: &mut Text, ready: &mut VecDeque<Result<Record>>) -> Result<bool> {
        let is_small = text.rest().len() <= MAX_RECORD_BYTES;
        ensure!(is_small, "{}: {}, or a quote is not closed", text.line(), too_large());
        let (goes_on, mut start) = (text.grow()?, 0);
        let held = text.rest().len();
        let whole = rows(text.rest(), self.delimiter).filter(|(_, end)| *end < held || !goes_on);
        for (cells, end) in whole.collect::<Vec<_>>() {
            let length = end - std::mem::replace(&mut start, end);
            let raw = text.rest()[..length].trim_start_matches('\n').to_owned();
            text.pass(length - raw.len());
            ready.extend(self.record(&raw, &cells, text.line()).transpose());
            text.pass(raw.len());
        }
        Ok(goes_on)
    }

    /// `None` for a blank row, and for the header of a file that was appended.
    fn record(&self, raw: &str, cells: &StringRecord, line: usize) -> Result<Option<Record>> {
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
        // Spaces count, as before a completion, unless the header shows that they only align.
        let is_padded = self.cells.iter().any(|cell| cell != cell.trim());
        let cells =
            cells.iter().map(|cell| if is_padded { unpadded(cell) } else { cell.to_owned() });
        let fields = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let fields: Value = fields.map(|(name, cell)| (name.as_str(), cell)).collect();
        Ok(Some(Record { line, bytes: raw.len(), body: Body::Fields(fields) }))
    }
}
