#!/usr/bin/env bash
# Fine-tunes the default model for 60 steps at lr 2e-5 in each precision, and scores the saved
# weights in f32. Usage: finetune_quality.sh TEXT_FILE
set -euo pipefail
text=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

finetune() {
    ${FINETUNE:-cargo run --quiet --release -- finetune} --data "$text" --overwrite --sample-tokens 0 "$@"
}
score() {
    finetune --f32 --steps 0 --output "$work/scored" "$@" | sed -n 's/^held-out loss before: //p'
}

echo "before: $(score)"
for flags in "--f32" "--opt-level O1" "--opt-level O2" "--opt-level O2 --exact-gemm" "--recipe per-row" "--recipe int8"; do
    # shellcheck disable=SC2086
    finetune --steps 60 --lr 2e-5 --warmup 0 --schedule constant --output "$work/trained" $flags > /dev/null
    echo "$flags: $(score --model "$work/trained")"
done
