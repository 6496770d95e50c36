#!/usr/bin/env python3
"""Compares the default learning rate of `msamp finetune` with the best one of a sweep.

Usage: learning_rates.py MSAMP TEXT_FILE RESULTS_FILE

Each job doubles and halves its default until both neighbours of the best rate are worse. Every finished run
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
JOBS = [
    SMALL,
    f"{SMALL} --lora-rank 8",
    f"{SMALL} {LEAN}",
    f"{SMALL} --batch-size 1",
    f"{SMALL} --lora-rank 64",
    LARGE,
    f"{LARGE} --lora-rank 8",
    f"{LARGE} {LEAN}",
]
OTHER_SCHEDULE = f"{SMALL} --warmup 0 --schedule constant"


class Sweep:
    def __init__(self, program: str, text: Path, results: Path) -> None:
        self.program, self.results = program, results
        self.text = text.read_text()
        self.runs: dict[str, list[float]] = json.loads(results.read_text()) if results.exists() else {}

    def run(self, flags: str) -> list[float]:
        """The rate of a run of 24 steps, and how far it lowers the loss on the text's last 8,000 characters."""
        if flags not in self.runs:
            with tempfile.TemporaryDirectory() as work:
                Path(work, "train.txt").write_text(self.text[:-8000])
                Path(work, "test.txt").write_text(self.text[-8000:])
                job = "finetune --data train.txt --eval-data test.txt --steps 24 --sample-tokens 0 --recipe per-tensor"
                run = subprocess.run([self.program, *job.split(), *flags.split()], cwd=work, capture_output=True, text=True, check=True)
                rate = json.loads(Path(work, "finetune-output/run.json").read_text())["settings"]["lr"]
            after, before = re.findall(r"loss after: (\S+) \(before: (\S+)\)", run.stdout)[0]
            self.runs[flags] = [rate, float(before) - float(after)]
            self.results.write_text(json.dumps(self.runs, indent=1))
        return self.runs[flags]

    def share(self, flags: str) -> float:
        """Prints the gain at each multiple of the default, and gives the default's share of the best."""
        default, gain = self.run(flags)
        gains = {1.0: gain}
        while untried := {max(gains, key=lambda own: gains[own]) * step for step in (0.5, 2)} - gains.keys():
            gains |= {factor: self.run(f"{flags} --lr {default * factor:g}")[1] for factor in untried}
        row = ", ".join(f"{own:.4f} at x{factor:g}" for factor, own in sorted(gains.items()))
        print(f"{flags}: the default is {default:g}. {row}. It keeps {gain / max(gains.values()):.1%}", flush=True)
        return gain / max(gains.values())


def main() -> None:
    program, text, results = (Path(word).resolve() for word in sys.argv[1:])
    sweep = Sweep(str(program), text, results)
    shares = [sweep.share(flags) for flags in JOBS]
    sweep.share(OTHER_SCHEDULE)
    sys.exit("a default keeps under 90% of the best gain" if min(shares) < 0.9 else 0)


if __name__ == "__main__":
    main()
