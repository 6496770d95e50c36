#!/usr/bin/env python3
"""Runs MPI jobs on this host, and prints the tables of docs/distributed.md."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

from compare import build, table

MODES = {"replicated": "`DataParallel`", "sharded": "`FsdpAdamW`"}


def output_of(ranks: int, command: list[str]) -> str:
    launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "--host", "localhost", "-n", str(ranks)]
    return subprocess.check_output([*launcher, *command] if ranks > 1 else command, text=True)


def ring_bytes(ranks: int) -> float:
    """What a rank sends for each weight in the best all-reduce of f32."""
    return 8 * (ranks - 1) / ranks


def counts(program: str) -> None:
    found = {ranks: json.loads(output_of(ranks, [program])) for ranks in (2, 4)}
    table(["", "Ranks", "Bytes held a weight", "Bytes sent a weight", "Share of an f32 all-reduce"], [
        [name, str(ranks), f"{row[mode]['held']:.3f}", f"{row[mode]['sent']:.3f}", f"{row[mode]['sent'] / ring_bytes(ranks):.3f}"]
        for mode, name in MODES.items() for ranks, row in found.items()])

    def held(mode: str, ranks: int) -> float:
        divided = max(0.0, 4 * (found[2][mode]["held"] - found[4][mode]["held"]))
        return found[2][mode]["held"] - divided / 2 + divided / ranks

    rows = []
    for billions in (7, 70):
        for ranks in (8, 512):
            cells = [(held(mode, ranks), found[4][mode]["sent"] / ring_bytes(4) * ring_bytes(ranks)) for mode in MODES]
            rows.append([f"{billions}B", str(ranks), *(f"{billions * kept:.1f} / {billions * sent:.1f}" for kept, sent in [(12.0, ring_bytes(ranks)), *cells])])
    table(["Model", "Ranks", "f32 AdamW", *MODES.values()], rows)


def losses(program: str, text: Path, steps: int) -> None:
    runs = {"One process, `--grad-accum 2`": (1, ["--grad-accum", "2"]), "Two ranks": (2, []), "Two ranks, `--shard`": (2, ["--shard"])}
    found: dict[str, tuple[float, float]] = {}
    for name, (ranks, flags) in runs.items():
        with tempfile.TemporaryDirectory() as folder:
            common = ["--data", str(text), "--output", folder, "--steps", str(steps), "--batch-size", "2", "--sample-tokens", "0",
                      "--lr", "5e-5", "--warmup", "0", "--schedule", "constant"]
            [(after, before)] = re.findall(r"held-out loss after: (\S+) \(before: (\S+)\)", output_of(ranks, [program, "finetune", *common, *flags]))
            found[name] = float(before), float(after)
    single = next(iter(found.values()))[1]
    table(["", "Held-out loss before", "After", "Against one process"],
          [[name, f"{before:.4f}", f"{after:.4f}", f"{after / single - 1:+.2%}"] for name, (before, after) in found.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="also fine-tune the default model on this file, with one and two ranks")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    programs = build(["--features", "mpi", "--bench", "distributed", "--bin", "msamp"])
    counts(programs["distributed"])
    if arguments.text:
        losses(programs["msamp"], arguments.text, arguments.steps)


if __name__ == "__main__":
    main()
