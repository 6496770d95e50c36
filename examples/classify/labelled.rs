//! A file of texts with labels: CSV or TSV with a header, JSON Lines, or a JSON array.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use msamp::cli::records;

#[derive(Debug, PartialEq)]
pub struct Labelled {
    pub text: String,
    pub label: String,
}

/// An error starts with its line number.
pub fn parse(extension: &str, contents: &str) -> Result<Vec<Labelled>> {
    if records::is_json(extension, contents) { from_json(contents) } else { from_table(contents) }
}

fn labelled(text: &str, label: &str) -> Result<Labelled> {
    ensure!(!text.trim().is_empty(), "`text` is empty");
    ensure!(!label.trim().is_empty(), "`label` is empty");
    Ok(Labelled { text: text.trim().to_owned(), label: label.trim().to_owned() })
}

fn from_json(contents: &str) -> Result<Vec<Labelled>> {
    let read = |record: &records::Record| {
        let fields = record.fields()?;
        let text = fields.get("text").and_then(Value::as_str).context("`text` must be a string")?;
        match fields.get("label") {
            Some(Value::String(label)) => labelled(text, label),
            Some(Value::Number(label)) => {
                labelled(text, &label.as_f64().unwrap_or_default().to_string())
            }
            Some(Value::Bool(label)) => labelled(text, &label.to_string()),
            _ => bail!("`label` must be a string or a number"),
        }
    };
    records::split(contents)?
        .iter()
        .map(|record| read(record).map_err(|error| anyhow!("{}: {error}", record.line)))
        .collect()
}

/// The delimiter is whichever one makes a row into a header. Rows above that are a title.
fn from_table(contents: &str) -> Result<Vec<Labelled>> {
    for delimiter in *b"\t,;|" {
        let reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(contents.as_bytes());
        let mut rows = reader.into_records();
        let column = |row: &csv::StringRecord, name: &str| {
            row.iter().position(|cell| cell.trim().eq_ignore_ascii_case(name))
        };
        let header = rows
            .by_ref()
            .take(10)
            .flatten()
            .find_map(|row| Some((column(&row, "text")?, column(&row, "label")?, row.len())));
        let Some((text, label, width)) = header else { continue };
        let mut all = Vec::new();
        for row in rows {
            let row = row?;
            let start = row.position().map_or(0, |position| position.byte() as usize);
            // Only on an error, because counting lines takes a pass over the file.
            let line = || {
                msamp::cli::text::line_after(
                    &contents[..contents.len() - contents[start..].trim_start_matches('\n').len()],
                )
            };
            let read = || {
                let (size, cell) =
                    (row.as_slice().len(), |index: usize| row.get(index).unwrap_or_default());
                ensure!(
                    size <= records::MAX_RECORD_BYTES,
                    "the row has {size} bytes, more than the limit"
                );
                ensure!(
                    row.iter().skip(width).all(|cell| cell.trim().is_empty()),
                    "there are more cells than in the header: quote the text"
                );
                let swallowed = cell(text)
                    .split('\n')
                    .skip(1)
                    .any(|line| line.split(char::from(delimiter)).count() >= width);
                ensure!(
                    !(swallowed && delimiter == b'\t'),
                    "a quote is not closed on this line: double it, and quote the whole text"
                );
                labelled(cell(text), cell(label))
            };
            if row.iter().any(|cell| !cell.trim().is_empty()) {
                all.push(read().map_err(|error| anyhow!("{}: {error}", line()))?);
            }
        }
        // The reader takes an unclosed quote as running to the end of the file.
        let open = all.last().is_some_and(|last: &Labelled| {
            last.text.contains('\n') && contents.matches('"').count() % 2 == 1
        });
        ensure!(
            !open,
            "{}: a quote is not closed before the end of the file",
            msamp::cli::text::line_after(contents)
        );
        return Ok(all);
    }
    bail!("1: there is no header with the columns `text` and `label`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_gives_the_same_records() {
        let clean = parse("tsv", "label\ttext\na\tone, two\nb\tthree\n").unwrap();
        assert_eq!(clean[0], Labelled { text: "one, two".into(), label: "a".into() });
        let forms = [
            ("csv", "Text,id,Label\n\"one, two\",1,a\n\n,,\nthree,2,b"),
            ("txt", "My data\n\nlabel;text\na;one, two\nb; three \n"),
            (
                "jsonl",
                "{\"text\":\"one, two\",\"label\":\"a\",\"id\":1}\n\n{\"label\":\"b\",\"text\":\"three\"}",
            ),
            (
                "",
                "[{\"text\":\"one, two\",\"label\":\"a\"},\n{\"text\":\"three\",\"label\":\"b\"}]",
            ),
        ];
        for (extension, contents) in forms {
            assert_eq!(parse(extension, contents).unwrap(), clean, "{contents}");
        }
    }

    #[test]
    fn a_bad_row_is_refused_with_its_line_and_cause() {
        let cases = [
            ("label,text\na,one\n\nb,two, three\n", "4: there are more cells"),
            ("label,text\na,one\n,two\n", "3: `label` is empty"),
            ("label\ttext\na\t\"one\nb\ttwo\n", "2: a quote is not closed"),
            ("label,text\na,\"one\nb,two\n", "4: a quote is not closed"),
            ("a,one\n", "1: there is no header"),
            ("{\"text\":\"one\",\"label\":1}\n{\"text\":\"two\"}", "2: `label` must be"),
        ];
        for (contents, expected) in cases {
            let error = parse("", contents).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
