#!/usr/bin/env bash
# Uses msamp as others get it. The built packages become a git repository, so that one install tests both that they
# are complete and that a git URL works.
set -euo pipefail
cd "$(dirname "$0")/.."
cache=${MSAMP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/msamp}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_PROFILE_DEV_DEBUG=false
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cargo package --locked --workspace --no-verify --allow-dirty
repository=$cache/repository version=$(cargo pkgid --package msamp | sed 's/.*[#@]//')
rm -rf "$repository"
for place in msamp:. msamp-cli:cli msamp-vendor:vendor; do
    folder=$repository/${place#*:}
    mkdir -p "$folder"
    tar -xzmf "$CARGO_TARGET_DIR/package/${place%:*}-$version.crate" -C "$folder" --strip-components=1 --exclude Cargo.lock
    mv "$folder/Cargo.toml.orig" "$folder/Cargo.toml"
done
cp Cargo.lock "$repository"
diff -r cuda/kernels "$repository/cuda/kernels"
git -C "$repository" init --quiet
git -C "$repository" add --all
git -C "$repository" -c user.name=test -c user.email=test@example.invalid commit --quiet --message packages

echo "== the program"
cargo install --locked --git "file://$repository" --debug --root "$work"
(
    cd "$work"
    bin/msamp finetune --model "$repository/tests/data/models/llama" --steps 2 --seq-len 16
    bin/msamp export finetune-output --format gguf --output model.gguf
    [ -s finetune-output/model.safetensors ] && [ -s model.gguf ]
)

echo "== a crate that depends on the library"
tests/transformers/run.sh "$work/bin/msamp" "file://$repository"
