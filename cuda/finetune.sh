#!/usr/bin/env bash
# Fine-tunes a tiny model on the CPU, on the GPU, and half on each. The held-out losses must agree.
# Usage: finetune.sh PROGRAM [MODEL_FOLDER]
set -euo pipefail
program=$1 model=${2:-tests/data/models/llama}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The held-out loss after a run, and before it.
losses() {
    "$program" --model "$model" --batch-size 2 --seq-len 8 --lr 3e-3 --sample-tokens 2 --output "$work/run" "$@" 2> "$work/log" |
        sed -n 's/^held-out loss after: \(.*\) (before: \(.*\))/\1 \2/p' || { cat "$work/log" >&2 && return 1; }
}
agree() {
    echo "$1: $2 on the CPU, $3 on the GPU"
    echo "$2 $3" | awk '{ fall = $2 - $1; off = $3 - $1; exit !(NF == 4 && fall > 0 && off * off < (0.2 * fall) ^ 2) }'
}

for flags in "--dtype f32" "--dtype bf16 --recompute --grad-accum 2" "--dtype bf16 --lora-rank 4 --merge"; do
    # shellcheck disable=SC2086
    agree "$flags" "$(losses --overwrite --steps 6 $flags)" "$(losses --overwrite --steps 6 --device cuda $flags)"
done
expected=$(losses --overwrite --steps 6)
losses --overwrite --steps 3 --save-every 3 --device cuda > /dev/null
agree "resumed on the CPU" "$expected" "$(losses --resume --steps 6 --device cpu)"
