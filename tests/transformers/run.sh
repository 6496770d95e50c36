#!/usr/bin/env bash
# Makes a project outside the checkout, runs msamp-vendor in it, and trains the copied models.
# Usage: run.sh [CRATE], where CRATE is the msamp to depend on (this checkout by default).
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
crate=$(cd "${1:-$here/../..}" && pwd)
cache=${MSAMP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/msamp}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_PROFILE_DEV_DEBUG=false

project=$cache/transformers
rm -rf "$project" && mkdir -p "$project" && cd "$project"
cp "$here/models.rs" "$crate/Cargo.lock" .
cat > Cargo.toml <<TOML
[package]
name = "trial"
edition = "2024"

[[test]]
name = "models"
path = "models.rs"

[dependencies]
anyhow = "1"
candle-core = "0.11.1"
msamp = { path = "$crate", default-features = false }
serde = "1"
serde_json = "1"
TOML

cargo build --package msamp --bin msamp-vendor
"$CARGO_TARGET_DIR/debug/msamp-vendor"
cargo tree --prefix none > tree
if grep '^clap ' tree; then
    echo "error: the copy turns the program's crates on" >&2 && exit 1
fi
cargo test -- --nocapture
cargo clippy --no-deps --tests -- -D warnings
