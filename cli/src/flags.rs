//! The values of flags that several commands have.

use std::num::ParseFloatError;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use msamp::models::{GgufFile, GgufType};
use serde::{Deserialize, Serialize};

/// A type of GGUF file that a model can be trained for.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    #[value(name = "q4_0")]
    Q4_0,
}

impl From<Target> for GgufType {
    fn from(Target::Q4_0: Target) -> Self {
        Self::Q4_0
    }
}

pub const LARGEST_COUNT: usize = 1 << 24;

pub fn device(text: &str) -> Result<String> {
    let text = text.to_lowercase();
    let numbered = text.strip_prefix("cuda:").is_some_and(|ordinal| ordinal.parse::<u8>().is_ok());
    ensure!(numbered || text == "cpu" || text == "cuda", "it must be cpu, cuda or cuda:N");
    Ok(text)
}

pub fn dtype(text: &str) -> Result<String> {
    match text.to_lowercase().as_str() {
        known @ ("f32" | "bf16") => Ok(known.to_owned()),
        "f16" => bail!("small gradients vanish in f16: use bf16"),
        _ => bail!("it must be f32 or bf16"),
    }
}

pub fn count(text: &str) -> Result<usize> {
    match text.parse()? {
        count @ 1..=LARGEST_COUNT => Ok(count),
        _ => bail!("it must be from 1 to {LARGEST_COUNT}"),
    }
}

pub fn non_negative(text: &str) -> Result<f64> {
    match text.parse()? {
        value @ 0.0..=1e30 => Ok(value),
        _ => bail!("it must be a finite number, 0 or more"),
    }
}

/// In the width that is used, since a value just below 1 may round to it.
pub fn fraction<T: FromStr<Err = ParseFloatError> + Into<f64> + Copy>(text: &str) -> Result<T> {
    let value: T = text.parse()?;
    ensure!((0.0..1.0).contains(&value.into()), "it must be 0 or more, and below 1");
    Ok(value)
}

pub fn positive(text: &str) -> Result<f64> {
    let value = non_negative(text).ok().filter(|&value| value > 0.0);
    value.ok_or_else(|| anyhow::anyhow!("it must be a finite number above 0"))
}

/// Makes a name that is a path independent of the current folder. A Hub id stays as it is.
pub fn settle_name(name: &mut String) -> Result<()> {
    let path = Path::new(name);
    // A GGUF file may be a link, as in the Hub's cache, and its parts are found by its own name.
    let settled = match path.file_name().filter(|_| GgufFile::is_at(path) && path.exists()) {
        Some(file) => std::path::absolute(path)?.with_file_name("").canonicalize()?.join(file),
        None if path.exists() => path.canonicalize()?,
        None => return Ok(()),
    };
    *name = settled.to_string_lossy().into_owned();
    Ok(())
}

/// Does the same for data. The id of a data set on the Hub stays as it is.
pub fn settle_paths(paths: &mut [PathBuf]) -> Result<()> {
    for path in paths.iter_mut().filter(|path| !crate::hub::is_data_set(path)) {
        *path = std::path::absolute(&path)?;
    }
    Ok(())
}
