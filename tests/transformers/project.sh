#!/usr/bin/env bash
# Makes a project in FOLDER as a user would, with msamp-vendor, around the programs of this folder.
# Usage: project.sh FOLDER CRATE, where CRATE is the msamp to depend on. Set CARGO_TARGET_DIR.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
project=$1 crate=$2

rm -rf "$project" && mkdir -p "$project" && cd "$project"
cp "$crate/Cargo.lock" .
# The manual's one whole program.
sed -n '/^use anyhow/,/^```/p' "$here/../../docs/stock-models.md" | sed '$d' > manual.rs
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

[dependencies]
anyhow = "1"
candle-core = "0.11.1"
msamp = { path = "$crate", default-features = false }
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

cargo build --package msamp --bin msamp-vendor
"$CARGO_TARGET_DIR/debug/msamp-vendor" | tee vendor.txt
