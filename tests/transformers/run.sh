#!/usr/bin/env bash
# Tests a project outside the checkout. It trains, its copy of candle-transformers agrees with PyTorch, and the docs'
# Rust blocks compile in it. It needs an MPI library and libclang, for the block that uses `Mpi`.
# Usage: run.sh [PROGRAM GIT_URL], as for project.sh.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cache=${MSAMP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/msamp}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_PROFILE_DEV_DEBUG=false

"$here/project.sh" "$cache/transformers" "$@"
cd "$cache/transformers"
cargo tree --prefix none > tree
if grep -E '^(clap|minijinja|parquet|ureq) ' tree; then
    echo "error: the library needs the program's crates" >&2 && exit 1
fi
cargo run --example quickstart
cargo test --test tiny -- --nocapture
cargo clippy --no-deps --all-targets --features msamp/mpi -- -D warnings 2>&1 | tee clippy.txt
if grep '^warning: `candle-transformers`' clippy.txt; then
    echo "error: a rewrite leaves a warning in the copy" >&2 && exit 1
fi
