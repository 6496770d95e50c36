//! Bounds on a template, which comes with a model and could otherwise hang or end the program.

use std::io;

use anyhow::{Result, ensure};
use minijinja::machinery::{Token, tokenize};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::input::MAX_RECORD_BYTES;

/// The steps of one rendering. A usual template takes a few hundred for each message.
const FUEL: u64 = 5_000_000;
/// The compiler recurses through a chain of operators, and through one of `elif`s.
const LONGEST_TAG: usize = 1000;
const MOST_ELIFS: usize = 300;
/// Above the 127 levels of a record.
const DEEPEST: usize = 160;
const LARGEST: usize = 8 * MAX_RECORD_BYTES;
/// What a value counts for, beside its text.
const VALUE_BYTES: usize = 16;

pub fn set(environment: &mut Environment) {
    environment.set_fuel(Some(FUEL));
    environment.add_filter("bounded", |value: Value, is_in_namespace: bool| {
        measure(&value, is_in_namespace, 0, &mut 0).map(|()| value)
    });
}

/// `source`, with the value of each `set` passed through the filter that bounds it.
pub fn bounded(source: &str) -> Result<String> {
    // The compiler will say what the lexer cannot read.
    let tokens =
        tokenize(source, false, Default::default(), Default::default()).map_while(Result::ok);
    let tokens: Vec<_> = tokens.collect();
    let (mut rewritten, mut copied, mut elifs) = (String::new(), 0, 0);
    for tag in tokens.split(|(token, _)| {
        matches!(
            token,
            Token::BlockStart | Token::BlockEnd | Token::VariableStart | Token::VariableEnd
        )
    }) {
        ensure!(tag.len() <= LONGEST_TAG, "an expression has more than {LONGEST_TAG} parts");
        elifs += usize::from(matches!(tag, [(Token::Ident("elif"), _), ..]));
        let assignment =
            tag.iter().position(|(token, _)| matches!(token, Token::Assign | Token::Pipe));
        if let [(Token::Ident("set"), _), .., (_, last)] = tag
            && let Some(at) = assignment.filter(|&at| matches!(tag[at].0, Token::Assign))
        {
            let is_in_namespace = tag[..at].iter().any(|(token, _)| matches!(token, Token::Dot));
            let (start, end) = (tag[at].1.end_offset as usize, last.end_offset as usize);
            rewritten += &format!(
                "{}({}) | bounded({is_in_namespace})",
                &source[copied..start],
                &source[start..end]
            );
            copied = end;
        }
    }
    ensure!(elifs <= MOST_ELIFS, "it has more than {MOST_ELIFS} `elif`s");
    Ok(rewritten + &source[copied..])
}

/// Only a namespace can change, so one inside another is the only way to a cycle.
fn measure(
    value: &Value,
    is_in_namespace: bool,
    depth: usize,
    bytes: &mut usize,
) -> Result<(), Error> {
    let refuse = |cause: &'static str| Err(Error::new(ErrorKind::InvalidOperation, cause));
    *bytes += VALUE_BYTES + value.as_str().map_or(0, str::len);
    if depth > DEEPEST || *bytes > LARGEST {
        return refuse("a variable is too large, or nested too deeply");
    }
    if is_in_namespace
        && value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace"))
    {
        return refuse("a namespace must not hold a namespace");
    }
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        for item in value.try_iter().into_iter().flatten() {
            measure(&item, is_in_namespace, depth + 1, bytes)?;
            if value.kind() == ValueKind::Map {
                measure(&value.get_item(&item)?, is_in_namespace, depth + 1, bytes)?;
            }
        }
    }
    Ok(())
}

/// A rendering, which refuses to grow far past the largest record.
#[derive(Default)]
pub struct Output(pub Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LARGEST {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
