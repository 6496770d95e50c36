//! The boundaries of docs/architecture.md, checked on the source.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module may use only those of lower layers.
const LAYERS: [&[&str]; 10] = [
    &["fp8", "sync"],
    &["error"],
    &["kernels"],
    &["backend"],
    &["autograd", "file"],
    &["param"],
    &["nn", "optim"],
    &["weights"],
    &["check", "distributed", "initialize", "models"],
    &["lib"],
];

struct Source {
    path: PathBuf,
    module: String,
    /// Without its comments.
    code: String,
}

fn sources_in(folder: &Path, module: Option<&str>) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let module = module.unwrap_or(path.file_stem().unwrap().to_str().unwrap()).to_owned();
        if path.is_dir() {
            sources.extend(sources_in(&path, Some(&module)));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
        sources.push(Source { code: lines.join("\n"), path, module });
    }
    sources
}

fn sources() -> Vec<Source> {
    sources_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), None)
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// The first name of each path from the crate's root.
fn used_from_root(code: &str) -> Vec<&str> {
    let is_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{') {
            Some(list) => names.extend(list.split('}').next().unwrap().split(',').map(str::trim)),
            None => names.push(path.split(|letter| !is_name(letter)).next().unwrap()),
        }
    }
    names
}

fn assert_never_named(modules: &[&str], words: &[&str]) {
    let sources = sources();
    for module in modules {
        assert!(sources.iter().any(|source| source.module == *module), "{module} is gone");
    }
    // The test of the block formats has candle's as its reference.
    let checked = sources.iter().filter(|source| !source.path.ends_with("quantized/tests.rs"));
    for source in checked.filter(|source| modules.contains(&source.module.as_str())) {
        for word in words {
            assert!(!source.code.contains(word), "{} names {word}", source.path.display());
        }
    }
}

#[test]
fn imports_point_down_the_layers() {
    for Source { path, module, code } in sources() {
        let own = layer_of(&module).unwrap_or_else(|| panic!("{module} is in no layer"));
        if own == LAYERS.len() - 1 {
            continue;
        }
        for name in used_from_root(&code).into_iter().filter(|name| *name != module) {
            let used = if ["Error", "Result"].contains(&name) { "error" } else { name };
            let is_below = layer_of(used).is_some_and(|layer| layer < own);
            assert!(is_below, "{} uses crate::{name}", path.display());
        }
    }
}

#[test]
fn only_the_back_ends_name_a_device_or_an_instruction_set() {
    let above = &LAYERS[layer_of("backend").unwrap() + 1..layer_of("lib").unwrap()].concat();
    let words = ["is_cpu", "is_cuda", "Device::", "Isa", "kernels::", "cuda::", "target_arch"];
    assert_never_named(above, &words);
}

#[test]
fn kernels_see_no_candle_tensor() {
    assert_never_named(&["kernels", "fp8"], &["candle_core::{", "::Tensor", "Storage", "Device"]);
}

#[test]
fn there_are_at_most_32_statics() {
    let is_static = |word: &&str| *word == "static" || word.ends_with("(static");
    let count: usize = sources()
        .iter()
        .map(|source| source.code.split_whitespace().filter(is_static).count())
        .sum();
    assert!((1..=32).contains(&count), "{count}");
}
