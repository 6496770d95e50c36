#!/usr/bin/env bash
# Uses the crate as others get it: the published archive, outside the checkout, and a git URL.
set -euo pipefail
cd "$(dirname "$0")/.."
cache=${MSAMP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/msamp}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_PROFILE_DEV_DEBUG=false
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cargo package --locked --no-verify --allow-dirty
archive=$cache/archive version=$(cargo pkgid | sed 's/.*[#@]//')
rm -rf "$archive" && mkdir -p "$archive"
tar -xzmf "$CARGO_TARGET_DIR/package/msamp-$version.crate" -C "$archive" --strip-components=1
diff -r cuda/kernels "$archive/cuda/kernels"

echo "== cargo install --example finetune"
cargo install --locked --path "$archive" --example finetune --debug --root "$work"
(cd "$work" && bin/finetune --model "$archive/tests/data/models/llama" --steps 2 --seq-len 16)
[ -s "$work/finetune-output/model.safetensors" ]

echo "== cargo install, from the archive and from a git URL"
cp -r "$archive" "$work/repository"
git -C "$work/repository" init --quiet
git -C "$work/repository" add --all
git -C "$work/repository" -c user.name=test -c user.email=test@example.invalid commit --quiet --message archive
for source in "--path $archive" "--git file://$work/repository"; do
    # shellcheck disable=SC2086
    cargo install --locked $source --debug --root "$work" --force
    "$work/bin/msamp" export "$work/finetune-output" --format gguf --output "$work/model.gguf" --overwrite
    "$work/bin/msamp-vendor" --help > /dev/null
done

echo "== a dependency from a git URL"
mkdir "$work/user" && cp Cargo.lock examples/quickstart.rs "$work/user"
cat > "$work/user/Cargo.toml" <<TOML
[package]
name = "user"
edition = "2024"

[[bin]]
name = "user"
path = "quickstart.rs"

[dependencies]
anyhow = "1"
candle-core = "0.11.1"
msamp = { git = "file://$work/repository", default-features = false }
TOML
(cd "$work/user" && cargo run && cargo tree --prefix none > "$work/tree")
if grep -E '^(clap|minijinja|parquet|ureq) ' "$work/tree"; then
    echo "error: the library needs the program's crates" >&2 && exit 1
fi

echo "== the models of candle-transformers"
tests/transformers/run.sh "$archive"
