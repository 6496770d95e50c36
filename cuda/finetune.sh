#!/usr/bin/env bash
# Fine-tunes a tiny model on the CPU, on the GPU, and half on each. The held-out losses must agree.
# Usage: finetune.sh PROGRAM [MODEL_FOLDER]
set -euo pipefail
program=$1 model=${2:-tests/data/models/llama}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The held-out loss after a run, and before it.
losses() {
    "$program" finetune --model "$model" --batch-size 4 --seq-len 16 --lr 1e-2 --warmup 0 --schedule constant \
        --sample-tokens 2 --output "$work/run" "$@" 2> "$work/log" |
        sed -n 's/^held-out loss after: \(.*\) (before: \(.*\))/\1 \2/p' || { cat "$work/log" >&2 && return 1; }
}
# Takes a label, the allowed difference as a share of the CPU's fall, and both runs' losses.
agree() {
    echo "$1: $3 on the CPU, $4 on the GPU"
    echo "$3 $4" | awk -v share="$2" '{ fall = $2 - $1; off = $3 - $1; exit !(NF == 4 && fall > 0 && off * off < (share * fall) ^ 2) }'
}
compare() {
    agree "${*:2}" "$1" "$(losses --overwrite --steps 20 "${@:2}")" "$(losses --overwrite --steps 20 --device cuda "${@:2}")"
}

compare 0.002 --f32
# In FP8 a last-bit difference can change a code, so two runs drift apart as two seeds do. Sums cut to a
# tensor core's precision have moved the result by 0.03 of the fall.
drift=0.1
compare $drift --dtype f32 --recipe per-tensor
compare $drift --dtype bf16 --recompute --grad-accum 2 --recipe per-tensor
compare $drift --dtype bf16 --recompute --recipe per-row
compare 0.2 --dtype bf16 --lora-rank 4 --merge --recipe per-tensor

expected=$(losses --overwrite --steps 20 --dtype bf16 --recipe per-tensor)
halfway=$(losses --overwrite --steps 10 --save-every 10 --device cuda)
agree "resumed on the CPU" $drift "$expected" "$(losses --resume --steps 20 --device cpu)"
grep -q '"dtype": *"bf16"' "$work/run/run.json" || { echo "error: the GPU's default, BF16, was not kept" >&2 && exit 1; }
if agree "half the steps, which must differ" $drift "$expected" "$halfway"; then exit 1; fi

# A run that chose int8 for the CPU goes on in FP8.
losses --overwrite --steps 10 --save-every 10 --dtype bf16 > /dev/null
agree "resumed on the GPU" $drift "$expected" "$(losses --resume --steps 20 --device cuda)"
