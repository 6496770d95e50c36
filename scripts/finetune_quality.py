#!/usr/bin/env python3
"""Fine-tunes SmolLM2-135M under each recipe and in f32, and compares how far the held-out loss falls.

Usage: finetune_quality.py MSAMP TEXT_FILE RESULTS_FILE

Each run takes the program's default rate and schedule, and one core. Every finished run is kept in RESULTS_FILE, so
a stopped comparison goes on. It fails if a recipe keeps under 98% of f32's gain over the seeds.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

JOB = "finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.txt --eval-data test.txt --steps 30 --sample-tokens 0"
SEEDS = [0, 1, 2]
HELD_OUT_CHARACTERS = 8000
# Each baseline, with the flags that are compared with it.
COMPARISONS = {
    "--f32": ["--recipe int8", "--recipe per-tensor", "--recipe per-row"],
    "--lora-rank 8 --f32": ["--lora-rank 8 --recipe int8"],
}


def gain(program: Path, text: str, flags: str) -> float:
    """How far a run lowers the loss on the end of the text. The program scores the saved weights in f32."""
    with tempfile.TemporaryDirectory() as work:
        Path(work, "train.txt").write_text(text[:-HELD_OUT_CHARACTERS])
        Path(work, "test.txt").write_text(text[-HELD_OUT_CHARACTERS:])
        command, variables = [str(program), *JOB.split(), *flags.split()], os.environ | {"RAYON_NUM_THREADS": "1"}
        run = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True, check=True)
    after, before = re.findall(r"loss after: (\S+) \(before: (\S+)\)", run.stdout)[0]
    return float(before) - float(after)


def main() -> None:
    program, source, results = (Path(word).resolve() for word in sys.argv[1:])
    gains: dict[str, float] = json.loads(results.read_text()) if results.exists() else {}
    kinds = [kind for baseline, others in COMPARISONS.items() for kind in [baseline, *others]]
    missing = [flags for kind in kinds for seed in SEEDS if (flags := f"{kind} --seed {seed}") not in gains]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for flags, found in zip(missing, pool.map(lambda flags: gain(program, source.read_text(), flags), missing)):
            gains[flags] = found
            results.write_text(json.dumps(gains, indent=1))

    shares = []
    for baseline, others in COMPARISONS.items():
        rows = {kind: [gains[f"{kind} --seed {seed}"] for seed in SEEDS] for kind in [baseline, *others]}
        for kind, row in rows.items():
            shares.append(sum(row) / sum(rows[baseline]))
            print(f"| `{kind}` | {', '.join(f'{own:.4f}' for own in row)} | {shares[-1]:.1%} |")
    sys.exit("a recipe keeps under 98% of f32's gain" if min(shares) < 0.98 else 0)


if __name__ == "__main__":
    main()
