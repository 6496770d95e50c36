//! The environment variables that Hugging Face's clients read.

use std::path::PathBuf;

use anyhow::{Context, Result};
use url::Url;

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and variables expanded, as no shell may have done.
fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let value = setting(name)?;
    Some(shellexpand::full_with_context_no_errors(&value, home, setting).into_owned().into())
}

fn home() -> Result<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or(std::env::home_dir().map(|home| home.join(".cache")));
    let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    home.context("set HF_HOME to a folder for models")
}

pub fn cache() -> Result<PathBuf> {
    path("HF_HUB_CACHE").map_or_else(|| Ok(home()?.join("hub")), Ok)
}

pub fn token() -> Option<String> {
    let file = path("HF_TOKEN_PATH").or_else(|| Some(home().ok()?.join("token")));
    setting("HF_TOKEN").or_else(|| std::fs::read_to_string(file?).ok())
}

pub fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE")
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
}

/// The proxy for `url`, as huggingface_hub chooses it. ureq's own choice ignores `NO_PROXY` and the scheme.
pub fn proxy(url: &Url) -> Option<String> {
    let either_case = |name: &str| setting(name).or_else(|| setting(&name.to_uppercase()));
    let host = url.host_str()?.trim_matches(['[', ']']);
    let names = [host.to_owned(), format!("{host}:{}", url.port_or_known_default()?)];
    let is_exempt = |entry: &str| {
        let entry = entry.trim().trim_start_matches(['*', '.']).to_lowercase();
        names.iter().any(|name| *name == entry || name.ends_with(&format!(".{entry}")))
    };
    let exempt = either_case("no_proxy").unwrap_or_default();
    if exempt.split(',').any(|entry| entry.trim() == "*" || is_exempt(entry)) {
        return None;
    }
    either_case(&format!("{}_proxy", url.scheme())).or_else(|| either_case("all_proxy"))
}
