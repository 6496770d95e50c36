//! A file of texts with labels: CSV or TSV with a header, JSON or Parquet.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use msamp_cli::input::{Contents, Record, Wanted, entries};
use unicode_normalization::UnicodeNormalization;

#[derive(Debug, PartialEq)]
pub struct Labelled {
    pub text: String,
    pub label: String,
}

fn is_named(key: &str, name: &str) -> bool {
    key.trim().eq_ignore_ascii_case(name)
}

pub const TABLE: Wanted = Wanted {
    is_header: &is_header,
    is_column: &is_column,
    is_strict: true,
    advice: "It needs `text` and `label`",
};

fn is_column(key: &str) -> bool {
    is_named(key, "text") || is_named(key, "label")
}

fn is_header(names: &[String]) -> bool {
    ["text", "label"].iter().all(|name| names.iter().any(|key| is_named(key, name)))
}

/// An error starts with its line number.
pub fn parse(contents: Contents) -> Result<Vec<Labelled>> {
    let Contents::Records { records, .. } = contents else {
        bail!("1: there is no header with the columns `text` and `label`");
    };
    // The first spelling of each label, in any letter case, with its line.
    let (mut all, mut spellings) = (Vec::new(), HashMap::new());
    for record in records {
        let record = record?;
        let own = labelled(&record).map_err(|error| anyhow!("{}: {error}", record.line))?;
        let folded: String = caseless::default_case_fold_str(&own.label).nfc().collect();
        let (first, line) = spellings.entry(folded).or_insert((own.label.clone(), record.line));
        ensure!(
            *first == own.label,
            "{}: the label `{}` differs from `{first}` on line {line} only in letter case: spell them alike",
            record.line,
            own.label
        );
        all.push(own);
    }
    Ok(all)
}

fn labelled(record: &Record) -> Result<Labelled> {
    let fields = record.fields()?;
    let field =
        |name: &str| entries(&fields).find(|own| is_named(&own.0, name)).unwrap_or_default().1;
    let (text, label) = (field("text"), field("label"));
    let text = text.as_str().context("`text` must be a string")?.trim();
    let label = match serde_json::to_value(&label)? {
        serde_json::Value::String(label) => label.trim().nfc().collect(),
        serde_json::Value::Number(label) => label.as_f64().unwrap_or_default().to_string(),
        serde_json::Value::Bool(label) => label.to_string(),
        _ => bail!("`label` must be a string or a number"),
    };
    ensure!(!text.is_empty(), "`text` is empty");
    ensure!(!label.is_empty(), "`label` is empty");
    Ok(Labelled { text: text.to_owned(), label })
}

#[cfg(test)]
mod tests {
    use msamp_cli::input::{recognize, text::Text};

    use super::*;

    fn parse(extension: &str, contents: &'static str) -> Result<Vec<Labelled>> {
        super::parse(recognize(Text::new(contents.as_bytes()), extension, TABLE)?)
    }

    #[test]
    fn a_label_is_one_class_in_any_normal_form() {
        let all = parse("csv", "label,text\ncaf\u{E9},one\ncafe\u{301},two\n").unwrap();
        assert_eq!([&all[0].label, &all[1].label], ["caf\u{E9}"; 2]);
    }

    #[test]
    fn every_format_gives_the_same_records() {
        let clean = parse("tsv", "label\ttext\na\tone, two\nb\tthree\n").unwrap();
        assert_eq!(clean[0], Labelled { text: "one, two".into(), label: "a".into() });
        let forms = [
            ("csv", "Text,id,Label\n\"one, two\",1,a\n\n,,\nthree,2,b"),
            ("csv", "My data as of May\nlabel,text\na,\"one, two\"\nb,three\n"),
            ("csv", "My data\n\nlabel;text\na;one, two\nb; three \n"),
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
            ("label,text\na,\"one\nb,two\n", "2: a quote is not closed"),
            (
                "label,text\nSpam,one\nspam,two\n",
                "3: the label `spam` differs from `Spam` on line 2",
            ),
            ("a,one\n", "1: there is no header"),
            ("{\"text\":\"one\",\"label\":1}\n{\"text\":\"two\"}", "2: `label` must be"),
        ];
        for (contents, expected) in cases {
            let error = parse(if contents.starts_with('{') { "" } else { "csv" }, contents)
                .unwrap_err()
                .to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
