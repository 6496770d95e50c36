//! Puts a copy of candle-transformers into a project, built unchanged against `msamp::nn`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage: msamp-vendor [DIR]

Run it in a Cargo package that depends on msamp. It copies candle-transformers from the registry
to DIR (vendor/candle-transformers by default), makes the copy's `candle_nn` mean `msamp::nn`, and
makes the package depend on the copy. No model source is edited.";

/// The release that matches the candle that this crate is built on.
const VERSION: &str = "0.11.1";
pub(crate) const FOLDER: &str = "vendor/candle-transformers";
const SHIM: &str = "msamp-nn";

fn cargo(arguments: &[&str]) -> Result<Vec<u8>> {
    let program = std::env::var_os("CARGO").unwrap_or("cargo".into());
    let output = Command::new(program).args(arguments).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("`cargo {}` failed", arguments[0]).into());
    }
    Ok(output.stdout)
}

fn find<'a>(list: &'a Value, field: &str, value: &str) -> Option<&'a Value> {
    list.as_array()?.iter().find(|item| item[field] == value)
}

/// Where the package gets msamp, as TOML keys, so that the copy uses the very same crate.
fn msamp_source(shim: &Path) -> Result<String> {
    let manifest = String::from_utf8(cargo(&["locate-project", "--message-format=plain"])?)?;
    let metadata: Value =
        serde_json::from_slice(&cargo(&["metadata", "--format-version=1", "--no-deps"])?)?;
    let package = find(&metadata["packages"], "manifest_path", manifest.trim())
        .ok_or("run this in a package, not at a workspace's root")?;
    let msamp = find(&package["dependencies"], "name", "msamp")
        .ok_or("this package does not depend on msamp: add it first")?;
    // A JSON string is also a TOML string.
    Ok(
        match (
            msamp["path"].as_str(),
            msamp["source"].as_str().and_then(|source| source.strip_prefix("git+")),
        ) {
            (Some(path), _) => format!("path = {}", json!(relative(Path::new(path), shim))),
            (_, Some(url)) => match url
                .split_once('?')
                .and_then(|(url, query)| Some((url, query.split_once('=')?)))
            {
                Some((url, (kind, name))) => {
                    format!("git = {}, {kind} = {}", json!(url), json!(name))
                }
                None => format!("git = {}", json!(url)),
            },
            _ => format!("version = {}", msamp["req"]),
        },
    )
}

/// `target` as seen from `folder`, so that the project can move. Both are canonical.
fn relative(target: &Path, folder: &Path) -> PathBuf {
    let shared = target.components().zip(folder.components()).take_while(|(a, b)| a == b).count();
    let up: PathBuf = folder.components().skip(shared).map(|_| "..").collect();
    if shared == 0 {
        target.to_owned()
    } else {
        up.join(target.components().skip(shared).collect::<PathBuf>())
    }
}

/// Has cargo fetch the crate, through a throwaway package in `scratch`.
fn fetch(scratch: &Path) -> Result<PathBuf> {
    let manifest = scratch.join("Cargo.toml");
    let package =
        "[package]\nname = \"fetch\"\nedition = \"2021\"\n[lib]\npath = \"lib.rs\"\n[workspace]\n";
    fs::create_dir(scratch)?;
    fs::write(
        &manifest,
        format!("{package}[dependencies]\ncandle-transformers = \"={VERSION}\"\n"),
    )?;
    let metadata = cargo(&[
        "metadata",
        "--format-version=1",
        "--quiet",
        "--manifest-path",
        &manifest.to_string_lossy(),
    ])?;
    fs::remove_dir_all(scratch)?;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    let found = find(&metadata["packages"], "name", "candle-transformers")
        .and_then(|package| package["manifest_path"].as_str());
    Ok(found
        .and_then(|manifest| Path::new(manifest).parent())
        .ok_or("cargo did not fetch candle-transformers")?
        .to_owned())
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_tree(&from, &to)? } else { fs::copy(from, to).map(drop)? }
    }
    Ok(())
}

fn shim_manifest(source: &str) -> String {
    let forwarded = ["accelerate", "cudnn", "metal", "metal-debug-labels", "mkl"];
    let features: String =
        forwarded.map(|feature| format!("{feature} = [\"candle-nn/{feature}\"]\n")).concat();
    format!(
        "[package]\nname = \"{SHIM}\"\nversion = \"0.0.0\"\nedition = \"2021\"\n\n[lib]\npath = \"lib.rs\"\n\n\
         [dependencies]\ncandle-nn = \"{VERSION}\"\nmsamp = {{ {source}, default-features = false }}\n\n\
         [features]\ncuda = [\"candle-nn/cuda\"]\n{features}"
    )
}

fn fill(folder: &Path) -> Result<()> {
    let shim = fs::canonicalize(folder)?.join(SHIM);
    let source = msamp_source(&shim)?;
    copy_tree(&fetch(&folder.join("fetch"))?, folder)?;
    fs::create_dir(&shim)?;
    fs::write(shim.join("Cargo.toml"), shim_manifest(&source))?;
    fs::write(shim.join("lib.rs"), "pub use msamp::nn::*;\n")?;
    let (path, theirs) =
        (folder.join("Cargo.toml"), format!("[dependencies.candle-nn]\nversion = \"{VERSION}\""));
    let manifest = fs::read_to_string(&path)?;
    if !manifest.contains(&theirs) {
        return Err("the manifest of candle-transformers is not as expected".into());
    }
    fs::write(
        path,
        manifest.replace(
            &theirs,
            &format!("[dependencies.candle-nn]\npackage = \"{SHIM}\"\npath = \"{SHIM}\""),
        ),
    )?;
    cargo(&["add", "--quiet", "candle-transformers", "--path", &folder.to_string_lossy()]).map(drop)
}

pub(crate) fn vendor(folder: &Path) -> Result<()> {
    let shown = folder.display();
    if folder.exists() {
        return Err(format!("{shown} exists already: remove it, or name another folder").into());
    }
    fs::create_dir_all(folder)?;
    fill(folder).inspect_err(|_| drop(fs::remove_dir_all(folder)))?;
    print(&format!(
        "copied   candle-transformers {VERSION} to {shown}, with its sources unchanged\n\
         added    {shown}/{SHIM}, a crate that re-exports msamp::nn\n\
         changed  {shown}/Cargo.toml: its candle-nn is now that crate\n\
         changed  Cargo.toml: candle-transformers is now the copy"
    ));
    Ok(())
}

/// A closed pipe is no failure.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// The `msamp-vendor` program.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let result = match &arguments[..] {
        [] => vendor(Path::new(FOLDER)),
        [flag] if flag == "--help" || flag == "-h" => {
            print(USAGE);
            Ok(())
        }
        [folder] if !folder.to_string_lossy().starts_with('-') => vendor(Path::new(folder)),
        _ => Err(format!("unexpected arguments\n\n{USAGE}").into()),
    };
    let report = |error: &_| drop(writeln!(std::io::stderr(), "error: {error}"));
    ExitCode::from(u8::from(result.inspect_err(report).is_err()))
}
