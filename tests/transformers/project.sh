#!/usr/bin/env bash
# Makes a project in FOLDER as a user would, with `msamp vendor`, around the programs of this folder and of the docs.
# Usage: project.sh FOLDER [PROGRAM GIT_URL]. Without those two, it takes this checkout's program and library.
# Set CARGO_TARGET_DIR.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
if [ $# = 3 ]; then
    program=$2 source="git = \"$3\""
else
    cargo build --manifest-path "$root/Cargo.toml" --bin msamp
    program=$CARGO_TARGET_DIR/debug/msamp source="path = \"$root\""
fi

rm -rf "$1" && mkdir -p "$1" && cd "$1"
cp "$root/Cargo.lock" "$root/examples/quickstart.rs" .
"$root/tests/doc_blocks.sh" > docs.rs
# The manual's one whole program.
sed -n '/^use anyhow/,/^```/p' "$root/docs/stock-models.md" | sed '$d' > manual.rs
cat > Cargo.toml <<TOML
[package]
name = "trial"
edition = "2024"

[[test]]
name = "tiny"
path = "$here/tiny/main.rs"

[[bin]]
name = "real"
path = "$here/real/main.rs"

[[bin]]
name = "manual"
path = "manual.rs"

[[example]]
name = "quickstart"
path = "quickstart.rs"

[[example]]
name = "docs"
path = "docs.rs"

[dependencies]
anyhow = "1"
candle-core = "0.11.1"
msamp = { $source }
rayon = "1"
serde = { version = "1", features = ["derive"] }
serde_json = "1"

# For real weights. The models' own code only calls the kernels, and takes long to optimise.
[profile.real]
inherits = "dev"
debug-assertions = false
overflow-checks = false
incremental = false

[profile.real.package]
TOML
for package in msamp candle-core candle-nn gemm gemm-common gemm-f32 half; do
    echo "$package.opt-level = 2" >> Cargo.toml
done

"$program" vendor | tee vendor.txt
