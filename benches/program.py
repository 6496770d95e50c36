#!/usr/bin/env python3
"""Measures the msamp program's handling of data, and prints the tables of docs/performance.md.

Run it on an idle Linux machine. It needs 3 GB of room for temporary files.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from compare import ROOT, build, run, table

# Each is one token, after a space.
WORDS = "the lamp was lit at night and a ship came in from sea with wind rain over rock".split()
# What ChatML adds to a question of four words and its answer.
FRAME = 14


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def packing(program: str, work: Path, rounds: int) -> None:
    with (work / "chats.jsonl").open("w") as file:
        for _ in range(400):
            print(json.dumps({"prompt": words(4), "completion": words(random.randint(20, 350) - FRAME)}), file=file)
    (work / "text.txt").write_text(words(40_000))
    jobs = {"Windows of 350 tokens": f"--data {work}/text.txt --seq-len 350",
            "Windows of 185 tokens, the chats' mean": f"--data {work}/text.txt --seq-len 185",
            "Chats of 20 to 350 tokens": f"--data {work}/chats.jsonl --chat-template chatml --seq-len 352"}

    def speed(flags: str) -> float:
        command = [program, "finetune", "--output", str(work / "out"), "--overwrite", "--steps", "12", "--sample-tokens", "0", "--recipe", "per-tensor", *flags.split()]
        held_out = ["--eval-data", str(work / "few.jsonl")]
        log = subprocess.run(command + held_out, capture_output=True, text=True, check=True).stderr
        return float(re.findall(r"(\d+) tokens/s", log)[-1])

    (work / "few.jsonl").write_text(json.dumps({"text": words(20)}))
    results = [{name: speed(flags) for name, flags in jobs.items()} for _ in range(rounds)]
    found = {name: median(result[name] for result in results) for name in jobs}
    first = next(iter(found.values()))
    table(["Batches of 4", "Real tokens a second", "Full windows = 1"], [[name, f"{own:.0f}", f"{own / first:.2f}"] for name, own in found.items()])


def reading(program: str, work: Path) -> None:
    """The tiny model's memory is nothing beside the data's, and its small vocabulary gives more tokens than a real one."""
    model, rows = ROOT / "tests/data/models/llama", []
    lines = "".join(json.dumps({"id": index, "prompt": words(5), "completion": words(5)}) + "\n" for index in range(10_000))
    for name, suffix, part in [("JSON records of 87 bytes", "jsonl", lines), ("Plain text", "txt", words(200_000) + "\n")]:
        path = work / f"large.{suffix}"
        with path.open("w") as file:
            while file.tell() < 1e9:
                file.write(part)
        start = time.monotonic()
        found = run([program, "finetune", "--model", str(model), "--data", str(path), "--output", str(work / "out"), "--overwrite", "--steps", "2"])
        rows.append([name, f"{found['mib']:.0f}", f"{time.monotonic() - start:.0f}"])
        path.unlink()
    table(["1 GB of", "Peak MiB", "Seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=["packing", "reading", "all"], default="all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", help="a built msamp, in place of a new release build")
    arguments = parser.parse_args()
    program = arguments.program or build(["--bin", "msamp"])["msamp"]
    random.seed(0)
    with tempfile.TemporaryDirectory() as work:
        if "all" in arguments.sections or "packing" in arguments.sections:
            packing(program, Path(work), arguments.rounds)
        if "all" in arguments.sections or "reading" in arguments.sections:
            reading(program, Path(work))


if __name__ == "__main__":
    main()
