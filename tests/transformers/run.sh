#!/usr/bin/env bash
# Runs msamp-vendor in a project outside the checkout, and compares the copied models with PyTorch.
# Usage: run.sh [CRATE], where CRATE is the msamp to depend on (this checkout by default).
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
crate=$(cd "${1:-$here/../..}" && pwd)
cache=${MSAMP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/msamp}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_PROFILE_DEV_DEBUG=false

"$here/project.sh" "$cache/transformers" "$crate"
cd "$cache/transformers"
cargo tree --prefix none > tree
if grep '^clap ' tree; then
    echo "error: the copy turns the program's crates on" >&2 && exit 1
fi
cargo test --test tiny -- --nocapture
cargo clippy --no-deps --bins --tests -- -D warnings 2>&1 | tee clippy.txt
if grep '^warning: `candle-transformers`' clippy.txt; then
    echo "error: a rewrite leaves a warning in the copy" >&2 && exit 1
fi
