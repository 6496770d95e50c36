#!/usr/bin/env python3
"""Trains SmolLM2-135M with each objective, at the default precision and in f32, and compares the held-out gains.

TEXT is any long text. Each run takes the program's defaults, and one core. Every finished run is kept in RESULTS, so a
stopped comparison goes on. It fails if an objective keeps under 95% of f32's gain over the seeds.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Each objective's flags, and the measure whose gain counts.
JOBS = {
    "dpo": ("--chat-template none --steps 40", "loss"),
    "kto": ("--chat-template none --steps 40 --batch-size 8 --kto", "loss"),
    "distillation": (f"--steps 30 --teacher {TEACHER}", "kl"),
    "grpo": ("--steps 30 --reward reward.py --max-tokens 14", "reward"),
}
HELD_OUT = 96
# A sample is right if its last number is the answer.
REWARD = rf"""#!{sys.executable}
import json, re, sys
for sample in map(json.loads, sys.stdin):
    print(int(re.findall(r"\d+", sample["completion"])[-1:] == [sample["answer"]]))
"""
Measures = dict[str, list[float]]


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def passages(text: str, prompt: int, answer: int) -> list[tuple[list[str], list[str]]]:
    """So many words as a prompt, and so many as its answer. Each word has the white space before it."""
    words = re.findall(r"\s*\S+", text)
    starts = range(0, len(words) - prompt - answer, prompt + answer)
    return [(words[at:at + prompt], words[at + prompt:at + prompt + answer]) for at in starts]


def preferences(texts: list[tuple[list[str], list[str]]]) -> list[dict[str, Any]]:
    """The true words are chosen over the same ones with two neighbours swapped."""
    draws, pairs = random.Random(0), []
    for prompt, answer in texts:
        at = draws.randrange(len(answer) - 1)
        spoilt = [*answer[:at], answer[at + 1], answer[at], *answer[at + 2:]]
        pairs.append({"prompt": "".join(prompt), "chosen": "".join(answer), "rejected": "".join(spoilt)})
    return pairs


def questions() -> list[dict[str, Any]]:
    sums = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(25) for b in range(25)]
    return random.Random(0).sample(sums, len(sums))


def write_data(work: Path, method: str, text: str) -> list[str]:
    if method == "distillation":
        (work / "train.txt").write_text(text[:-8000])
        (work / "test.txt").write_text(text[-8000:])
        return ["--data", "train.txt", "--eval-data", "test.txt"]
    records = questions() if method == "grpo" else preferences(passages(text, 12, 12))
    (work / "reward.py").write_text(REWARD)
    (work / "reward.py").chmod(0o755)
    if method == "kto":
        sides = [("chosen", "rejected")[at % 2] for at in range(len(records))]
        records = [{"prompt": own["prompt"], "completion": own[side], "label": side == "chosen"} for own, side in zip(records, sides)]
    write_lines(work / "train.jsonl", records[:-HELD_OUT])
    write_lines(work / "test.jsonl", records[-HELD_OUT:])
    return ["--data", "train.jsonl", "--eval-data", "test.jsonl"]


def train(program: Path, text: str, job: str) -> Measures:
    """Each held-out measure before and after. `job` is a method and more flags, or `supervised`, which the teacher scores."""
    method, *flags = job.split()
    with tempfile.TemporaryDirectory() as work:
        data = write_data(Path(work), method.replace("supervised", "distillation"), text)

        def finetune(model: str, more: list[str]) -> str:
            command = [str(program), "finetune", "--model", model, "--sample-tokens", "0", *data, *more]
            variables = os.environ | {"RAYON_NUM_THREADS": "1"}
            return subprocess.run(command, cwd=work, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

        if method == "supervised":
            finetune(STUDENT, ["--steps", "30", "--output", "tuned", *flags])
            printed = finetune("tuned", ["--steps", "0", "--teacher", TEACHER])
        else:
            printed = finetune(STUDENT, [*JOBS[method][0].split(), *flags])
    found = re.findall(r"held-out (\S+) after: (\S+) \(before: (\S+)\)", printed)
    return {name: [float(before), float(after)] for name, after, before in found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("program", "text", "results"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--only", nargs="+", default=list(JOBS), choices=list(JOBS))
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    program, text, results = arguments.program.resolve(), arguments.text.read_text(), arguments.results
    runs: dict[str, Measures] = json.loads(results.read_text()) if results.exists() else {}
    kinds = [f"{method}{flag}" for method in arguments.only for flag in (" --f32", "")]
    kinds += ["supervised"] if "distillation" in arguments.only else []
    jobs = {kind: [f"{kind} --seed {seed}" for seed in range(arguments.seeds)] for kind in kinds}
    missing = [job for own in jobs.values() for job in own if job not in runs]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job, found in zip(missing, pool.map(lambda job: train(program, text, job), missing)):
            runs[job] = found
            results.write_text(json.dumps(runs, indent=1))

    for kind, own in jobs.items():
        for name, (before, _) in runs[own[0]].items():
            print(f"{kind}: {name} from {before:.4f} to {', '.join(f'{runs[job][name][1]:.4f}' for job in own)}")

    def gain(kind: str, name: str) -> float:
        return mean(runs[job][name][1] - runs[job][name][0] for job in jobs[kind])

    shares = {method: gain(method, JOBS[method][1]) / gain(f"{method} --f32", JOBS[method][1]) for method in arguments.only}
    print("".join(f"{method}: {share:.1%} of f32's gain\n" for method, share in shares.items()), end="")
    sys.exit("an objective keeps under 95% of f32's gain" if min(shares.values()) < 0.95 else 0)


if __name__ == "__main__":
    main()
