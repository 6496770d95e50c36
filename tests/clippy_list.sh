#!/usr/bin/env bash
# clippy must know every path of docs/clippy.toml, and find the audit's calls of candle's wrong methods.
set -euo pipefail
cd "$(dirname "$0")/.."
found=$(CLIPPY_CONF_DIR=$PWD/docs cargo clippy --locked --test suite --message-format short 2>&1)
if grep 'clippy.toml' <<< "$found"; then
    echo "error: clippy refuses a line of the list" >&2 && exit 1
fi
for path in Tensor::{max_pool2d,avg_pool2d,upsample_nearest2d,scatter_add,unfold,sum_all} candle_nn::Activation; do
    grep -q "disallowed .*$path\`" <<< "$found" || { echo "error: clippy did not report $path" >&2 && exit 1; }
done
