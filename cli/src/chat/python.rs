//! Values as Python writes them. A space or a quote changes the tokens.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::literal::BREAKERS;

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn float(value: &Value) -> Option<String> {
    let number =
        f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer())?;
    // Rust turns to an exponent at the same sizes, but writes it without a sign or a leading zero.
    let text = format!("{number:?}");
    Some(match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    })
}

/// `str(value)`.
pub fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => repr(value),
    }
}

fn repr(value: &Value) -> String {
    let joined =
        |each: &dyn Fn(Value) -> String| items(value).map(each).collect::<Vec<_>>().join(", ");
    match value.kind() {
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        ValueKind::String => literal(value.as_str().unwrap_or_default()),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", joined(&|item| repr(&item))),
        ValueKind::Map => {
            let entry = |key| {
                format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", joined(&entry))
        }
        _ => float(value).unwrap_or_else(|| value.to_string()),
    }
}

fn literal(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let spelt = |c: char| match c {
        '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() || matches!(c, '\u{A0}' | '\u{AD}') => format!("\\x{:02x}", c as u32),
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(spelt).collect::<String>())
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn json(value: &Value) -> String {
    let options = Kwargs::from_iter::<[(&str, Value); 0]>([]);
    Dumps::new(&options).map(|dumps| dumps.write(value, 0)).unwrap_or_default()
}

/// The arguments of `json.dumps`, with the defaults of transformers' `tojson`.
pub struct Dumps {
    ensure_ascii: bool,
    indent: Option<String>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
    /// Runs of format 1 wrote `1e-7` for Python's `1e-07`.
    pub keeps_rust_floats: bool,
}

impl Dumps {
    pub fn new(options: &Kwargs) -> Result<Self, Error> {
        let indent =
            options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
                Some(width) => " ".repeat(width.min(64)),
                None => indent.as_str().unwrap_or_default().to_owned(),
            });
        let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
        let [between_items, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
            None => usual,
            Some(given) => (given.try_into()).map_err(|_| {
                Error::new(ErrorKind::InvalidOperation, "separators must be a pair")
            })?,
        };
        let flag = |name| {
            Ok::<_, Error>(options.get::<Option<Value>>(name)?.is_some_and(|own| own.is_true()))
        };
        let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
        options.assert_all_used()?;
        Ok(Self {
            ensure_ascii,
            indent,
            between_items,
            after_key,
            sort_keys,
            keeps_rust_floats: false,
        })
    }

    pub fn write(&self, value: &Value, depth: usize) -> String {
        let inner = |value: &Value| self.write(value, depth + 1);
        let (open, close, parts): (char, char, Vec<String>) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                ('[', ']', items(value).map(|own| inner(&own)).collect())
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = items(value).collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let own = inner(&value.get_item(key).unwrap_or_default());
                    format!("{}{}{own}", inner(&key.to_string().into()), self.after_key)
                };
                ('{', '}', keys.iter().map(entry).collect())
            }
            _ => return self.scalar(value),
        };
        let [outer, within] = [depth, depth + 1].map(|depth| match &self.indent {
            Some(indent) if !parts.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        });
        let parts = parts.join(&format!("{}{within}", self.between_items));
        format!("{open}{within}{parts}{outer}{close}")
    }

    fn scalar(&self, value: &Value) -> String {
        let number = float(value).filter(|_| !self.keeps_rust_floats);
        let text = number.unwrap_or_else(|| serde_json::to_string(value).unwrap_or_default());
        if !self.ensure_ascii {
            return text;
        }
        text.encode_utf16().fold(String::new(), |mut ascii, unit| {
            let _ = match char::from_u32(unit.into()) {
                // A breaker must reach the tokenizer as it is.
                Some(c) if c < '\x7F' || BREAKERS.contains(&c) => ascii.write_char(c),
                _ => write!(ascii, "\\u{unit:04x}"),
            };
            ascii
        })
    }
}
