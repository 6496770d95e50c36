#!/usr/bin/env python3
"""Compares the default learning rate of `msamp finetune` with the best one of a sweep.

Usage: learning_rates.py MSAMP TEXT_FILE RESULTS_FILE

Each job doubles and halves its rate until both neighbours of the best one are worse. Every finished run
is kept in RESULTS_FILE, so a stopped sweep goes on. It fails if a default keeps under 90% of the best gain.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "--model HuggingFaceTB/SmolLM2-360M-Instruct"
LEAN = "--factored --beta1 0 --step-in-backward"
# The flags of each job, and the rate at which its sweep starts.
JOBS = [
    (SMALL, 2e-4),
    (f"{SMALL} --lora-rank 8", 1.6e-3),
    (f"{SMALL} {LEAN}", 1e-4),
    (f"{SMALL} --batch-size 1", 1e-4),
    (LARGE, 1e-4),
    (f"{LARGE} --lora-rank 8", 1.6e-3),
    (f"{LARGE} {LEAN}", 1e-4),
    (f"{SMALL} --batch-size 16", 2e-4),
    (f"{SMALL} --lora-rank 64", 4e-4),
]
SCHEDULE = "--warmup 3 --schedule linear"
OTHER_SCHEDULES = ["--warmup 0 --schedule constant", "--warmup 0 --schedule linear"]


class Sweep:
    def __init__(self, program: str, text: Path, results: Path) -> None:
        self.program, self.results = program, results
        self.text = text.read_text()
        self.gains: dict[str, float] = json.loads(results.read_text()) if results.exists() else {}

    def gain(self, flags: str) -> float:
        """How far 24 steps lower the loss on the text's last 8,000 characters."""
        if flags not in self.gains:
            with tempfile.TemporaryDirectory() as work:
                Path(work, "train.txt").write_text(self.text[:-8000])
                Path(work, "test.txt").write_text(self.text[-8000:])
                job = "finetune --data train.txt --eval-data test.txt --steps 24 --sample-tokens 0"
                words = [self.program, *job.split(), *flags.split()]
                run = subprocess.run(words, cwd=work, capture_output=True, text=True, check=True)
            after, before = re.findall(r"loss after: (\S+) \(before: (\S+)\)", run.stdout)[0]
            self.gains[flags] = float(before) - float(after)
            self.results.write_text(json.dumps(self.gains, indent=1))
        return self.gains[flags]

    def best(self, flags: str, rate: float) -> tuple[float, float]:
        """The best rate, and its gain."""
        while True:
            gains = {lr: self.gain(f"{flags} --lr {lr:g}") for lr in (rate, rate / 2, rate * 2)}
            best = max(gains, key=lambda lr: gains[lr])
            if best == rate:
                return rate, gains[rate]
            rate = best


def main() -> None:
    program, text, results = (Path(word).resolve() for word in sys.argv[1:])
    sweep = Sweep(str(program), text, results)
    bests = [sweep.best(f"{flags} {SCHEDULE}", start) for flags, start in JOBS]
    for schedule in OTHER_SCHEDULES:
        rate, gain = sweep.best(f"{SMALL} {schedule}", 1e-4)
        print(f"{SMALL} {schedule}: {gain:.4f} at {rate:g}", flush=True)
    shares = []
    for (flags, _), (rate, gain) in zip(JOBS, bests, strict=True):
        shares.append(sweep.gain(flags) / gain)
        print(f"{flags}: {gain:.4f} at {rate:g}, and the default keeps {shares[-1]:.1%}", flush=True)
    sys.exit("a default keeps under 90% of the best gain" if min(shares) < 0.9 else 0)


if __name__ == "__main__":
    main()
