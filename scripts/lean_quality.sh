#!/usr/bin/env bash
# Fine-tunes SmolLM2-135M for 300 steps at AdamW's rate under the flags that save memory, with two
# seeds, and prints the held-out losses. Usage: lean_quality.sh TEXT_FILE
set -euo pipefail
text=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for flags in "--f32" "--recipe per-tensor --factored"{""," --beta1 0"," --beta1 0 --step-in-backward"}; do
    for seed in 0 1; do
        # shellcheck disable=SC2086
        ${FINETUNE:-cargo run --quiet --release -- finetune} --model HuggingFaceTB/SmolLM2-135M --data "$text" \
            --steps 300 --batch-size 2 --seq-len 128 --lr 2e-5 --warmup 0 --schedule constant --seed $seed --sample-tokens 0 \
            --output "$work" --overwrite $flags | sed -n "s/^held-out loss after:/$flags, seed $seed:/p"
    done
done
