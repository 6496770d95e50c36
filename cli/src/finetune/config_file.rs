//! A TOML file of flags, under those of the command line.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, ArgMatches, Command};
use toml::{Table, Value};

use super::args::is_given;
use crate::text;

/// Two ways to set one thing, so that either on the command line overrides the other in the file. Any other
/// flags that cannot go together are an error.
const ALTERNATIVES: [[&str; 2]; 3] =
    [["steps", "epochs"], ["resume", "overwrite"], ["recompute", "no_recompute"]];

/// `words`, over those of any `--config`. A fault in `words` themselves is clap's own error.
pub fn matches(command: Command, words: Vec<OsString>) -> Result<ArgMatches> {
    let mut command = command.no_binary_name(true);
    let given = command.try_get_matches_from_mut(&words)?;
    let Some(path) = given.get_one::<PathBuf>("config") else { return Ok(given) };
    let source = text::read(path)?;
    let mut merge = || {
        let mut all = Vec::new();
        for (key, value) in &source.parse::<Table>()? {
            let flag = flag_named(&command, key)?;
            let is_replaced_by = |typed: &Arg| {
                let names = [flag, typed].map(|flag| flag.get_id().as_str());
                typed == flag
                    || ALTERNATIVES.iter().any(|pair| names.iter().all(|name| pair.contains(name)))
            };
            let mut typed =
                command.get_arguments().filter(|typed| is_given(&given, typed.get_id().as_str()));
            if !typed.any(is_replaced_by) {
                all.extend(spelt(flag, value)?.into_iter().map(OsString::from));
            }
        }
        all.extend(words.iter().cloned());
        command.try_get_matches_from_mut(all).map_err(|error| {
            let text = error.to_string();
            anyhow!(
                "{}",
                text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default()
            )
        })
    };
    merge().with_context(|| path.display().to_string())
}

fn flag_named<'a>(command: &'a Command, key: &str) -> Result<&'a Arg> {
    let long = key.replace('_', "-");
    let is_allowed = !matches!(long.as_str(), "config" | "help" | "version");
    let flag = command.get_arguments().find(|own| is_allowed && own.get_long() == Some(&long));
    flag.with_context(|| format!("`{key}` is not a flag that the file can set: see --help"))
}

/// The words that would give `flag` this value.
fn spelt(flag: &Arg, value: &Value) -> Result<Vec<String>> {
    let long = flag.get_long().unwrap_or_default();
    let is_switch = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
    let word = |value: &Value, prefix: &str| match value {
        Value::String(text) => Ok(format!("--{long}={prefix}{text}")),
        Value::Integer(number) => Ok(format!("--{long}={prefix}{number}")),
        Value::Float(number) => Ok(format!("--{long}={prefix}{number}")),
        _ => bail!("`{long}` must be a string or a number, not a {}", value.type_str()),
    };
    match value {
        Value::Boolean(false) if long == "recompute" => Ok(vec!["--no-recompute".to_owned()]),
        Value::Boolean(is_on) if is_switch => {
            Ok(Vec::from_iter(is_on.then(|| format!("--{long}"))))
        }
        _ if !flag.get_action().takes_values() => bail!("`{long}` must be true or false"),
        Value::Array(all) if all.is_empty() => bail!("`{long}` is an empty list"),
        Value::Array(all) => all.iter().map(|own| word(own, "")).collect(),
        Value::Table(all) if long == "column" => {
            all.iter().map(|(name, key)| word(key, &format!("{name}="))).collect()
        }
        _ => Ok(vec![word(value, "")?]),
    }
}
