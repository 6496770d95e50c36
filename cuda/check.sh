#!/usr/bin/env bash
# Checks the CUDA and NCCL code without a GPU: see docs/cuda.md. It needs Linux on x86-64, g++, make,
# jq and micromamba. The toolkit and the builds are kept in $MSAMP_CACHE.
set -euo pipefail
cd "$(dirname "$0")/.."
source cuda/toolkit.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "error: $*" >&2
    exit 1
}

# One profile for everything, because each would compile candle's kernels again.
echo "== clippy"
cargo clippy --locked --profile test --features cuda -- -D warnings
cargo clippy --locked --profile test --features nccl --all-targets -- -D warnings

echo "== build and link"
cargo test --locked --no-run --features nccl --lib --test cuda --test distributed --bench gpu \
    --message-format json-render-diagnostics > "$work/built"
cargo build --locked --profile test --features nccl --examples --message-format json-render-diagnostics >> "$work/built"
program() {
    jq -r --arg name "$1" 'select(.executable != null and .target.name == $name) | .executable' "$work/built"
}

echo "== PTX"
ptx=$(jq -r 'select(.reason == "build-script-executed" and (.package_id | startswith("path+"))) | .out_dir' "$work/built" | head -n 1)/kernels.ptx
grep -q 'ld\..*v4\.[ub]32' "$ptx" && grep -q 'st\..*v4\.[ub]32' "$ptx" || fail "the PTX has no 16-byte accesses"
for architecture in sm_80 sm_89 sm_90; do
    ptxas --gpu-name $architecture --warn-on-spills --warn-on-local-memory-usage --warning-as-error "$ptx" -o "$work/cubin"
done

echo "== the stand-in"
candle=$(cargo metadata --locked --features cuda --format-version 1 |
    jq -r '.packages[] | select(.name == "candle-kernels") | .manifest_path')
# Make goes by dates, and a checkout's are new. The copy changes only where the contents do.
built=$MSAMP_CACHE/stand-in
mkdir -p "$built/source" "$built/kernels" "$built/nodriver"
for file in cuda/stand_in/*; do cmp -s "$file" "$built/source/${file##*/}" || cp "$file" "$built/source"; done
for file in cuda/kernels/*; do cmp -s "$file" "$built/kernels/${file##*/}" || cp "$file" "$built/kernels"; done
stand_in() {
    make --silent --jobs 2 -C "$built/source" OUT="$built" TOOLKIT="$toolkit" CANDLE="${candle%/*}/src" "$@"
}
stand_in KERNELS="$built/kernels"
ln -sf "$CUDA_HOME/lib/stubs/libcuda.so" "$built/nodriver/libcuda.so.1"
on_stand_in() {
    LD_LIBRARY_PATH=$built/nodriver:$LD_LIBRARY_PATH LD_PRELOAD=${library:-$built}/stand_in.so STAND_IN_TRACE=$work "$@"
}

on_stand_in "$(program msamp)" backend::cuda
STAND_IN_REFUSED_SIZE=67334 on_stand_in "$(program cuda)"
STAND_IN_ARCH=80 on_stand_in "$(program cuda)" layer:: training::
on_stand_in "$(program distributed)" nccl:: --nocapture
on_stand_in "$(program gpu)" --size 16 > /dev/null
on_stand_in cuda/finetune.sh "$(program finetune)"

# Plants a bug in a copy of the kernels, which the tests must then report in these words.
planted() {
    local file=$1 change=$2 filter=$3 report=$4 library=$work/planted
    echo "== planted in $file: $change"
    rm -rf "$library" && mkdir "$library" && cp -r cuda/kernels "$library"
    sed -i "$change" "$library/kernels/$file"
    cmp -s "cuda/kernels/$file" "$library/kernels/$file" && fail "the change no longer applies"
    stand_in KERNELS="$library/kernels" OURS="$library"
    on_stand_in "$(program cuda)" "$filter" > "$work/log" 2>&1 && fail "the tests passed"
    grep -m 1 "$report" "$work/log" || fail "the tests failed for another reason: $(tail "$work/log")"
}
planted adam.cu 's/gradient \* c.gain2 \* gradient/gradient * gradient * c.gain2/' adam::every_option "is off by"
planted cast.cu 's/return row < rows ?/return row <= rows ?/' layer::all_three "out of bounds"
planted dropout.cu 's/u64 span, float drop_p/float drop_p, u64 span/' ops::dropout "but the signature has"
echo "== the CUDA checks passed"
