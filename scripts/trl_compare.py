#!/usr/bin/env python3
"""Compares the objectives of `msamp finetune` with TRL's trainers.

    trl_compare.py check MSAMP TEXT   Each loss and its gradient under --f32. It fails past a difference of 1e-4.
    trl_compare.py speed MSAMP TEXT   The seconds of a step and the peak memory. Run it on an idle Linux machine.
    trl_compare.py record MSAMP       Writes TRL's figures for the tiny models to tests/data/trl-steps.jsonl.

TEXT is any long text. It needs a Python that has trl.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from objective_quality import STUDENT, TEACHER, passages, preferences, write_lines

ROOT = Path(__file__).resolve().parent.parent
Records = list[dict[str, Any]]
# Few samples tie under this reward, so both sides learn from all of them.
REWARD = """import json, sys
for line in sys.stdin:
    open("samples.jsonl", "a").write(line)
    print(sum(json.loads(line)["completion"].encode()) % 101)
"""
# Each case has its method, its flags, and the same for TRL.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "DPO": ("dpo", "", {}),
    "DPO, beta 0.5": ("dpo", "--beta 0.5", {"beta": 0.5}),
    "KTO": ("kto", "--kto --bad-weight 2", {"undesirable_weight": 2.0}),
    "KTO, all good": ("kto", "--kto", {}),
    "Distillation": ("distillation", "", {}),
    "Distillation, reversed at temperature 2": ("distillation", "--reverse-kl --temperature 2", {"beta": 1.0, "temperature": 2.0}),
    "GRPO": ("grpo", "", {}),
    "GRPO, with a penalty at temperature 0.7": ("grpo", "--kl-penalty 0.5 --temperature 0.7", {"beta": 0.5, "temperature": 0.7}),
}
STEPS_TIMED = 5
# By default glibc gives large buffers back, and each step faults them in again. msamp tells it not to.
KEEPING_MEMORY = ["MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=100000000000"]


def reward(text: str) -> float:
    return sum(text.encode()) % 101


def records_for(method: str, pairs: Records, are_all_good: bool = False) -> Records:
    if method == "dpo":
        return pairs
    if method == "grpo":
        return [{"prompt": pair["prompt"]} for pair in pairs]
    answers = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    if method == "distillation":
        return answers
    # Each side matches answers with other prompts in its own way, and for two records there is only one.
    return [answer | {"label": are_all_good or at == 0} for at, answer in enumerate(answers[:2])]


def command_for(program: Path, work: Path, method: str, records: Records, models: tuple[str, str], group: tuple[int, int]) -> list[str]:
    """`group` is the size of GRPO's, and the most tokens of a sample."""
    write_lines(work / "data.jsonl", records)
    write_lines(work / "held-out.jsonl", records[:2])
    (work / "reward.py").write_text(REWARD)
    own = {"distillation": ["--teacher", models[1]],
           "grpo": ["--reward", f"{sys.executable} reward.py", "--group-size", str(group[0]), "--max-tokens", str(group[1])]}
    usual = "--data data.jsonl --eval-data held-out.jsonl --chat-template none --sample-tokens 0 --output out --overwrite"
    return [str(program), "finetune", "--model", models[0], *usual.split(), *own.get(method, [])]


def drawn_tokens(work: Path, model: str, count: int, most: int, mean_length: float) -> dict[str, list[list[int]]]:
    """Those of the last step's samples, from their text. The held-out data's samples come after them."""
    from transformers import AutoTokenizer

    tokenizer, lines = AutoTokenizer.from_pretrained(model), (work / "samples.jsonl").read_text().split("\n")[:-1]
    samples: dict[str, list[list[int]]] = {}
    for sample in map(json.loads, lines[-2 * count:-count]):
        ids = tokenizer(sample["completion"], add_special_tokens=False).input_ids
        samples.setdefault(sample["prompt"], []).append([*ids, tokenizer.eos_token_id][:most])
    if sum(len(ids) for group in samples.values() for ids in group) != round(mean_length * count):
        sys.exit("a sample's text does not give its tokens again: try another TEXT")
    return samples


def third_step(program: Path, name: str, pairs: Records, models: tuple[str, str], rate: float) -> dict[str, Any]:
    """Both sides' loss and gradient for the weights after two steps, which differ from the reference."""
    from safetensors.torch import load_file
    from trl_peer import Job, Watcher, trainer_for

    (method, flags, settings), (size, most) = CASES[name], (4, 6)
    records = records_for(method, pairs[:2] if method == "grpo" else pairs, "all good" in name)
    flags += f" --f32 --lr {rate} --warmup 0 --schedule constant --clip 0"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        command = command_for(program, work, method, records, models, (size, most))
        subprocess.run([*command, *flags.split(), "--steps", "2", "--save-every", "1"], cwd=work, check=True, capture_output=True)
        subprocess.run(["cp", "-r", "out", "second"], cwd=work, check=True)
        subprocess.run([program, "finetune", "--resume", "--output", "out", "--steps", "3"], cwd=work, check=True, capture_output=True)
        metrics = json.loads((work / "out/metrics.jsonl").read_text().splitlines()[-1])
        before, after = (load_file(work / own / "checkpoint.safetensors") for own in ("second", "out"))

        job = Job(method, str(work / "second"), models[method == "distillation"], records, len(records), settings=settings, reward=reward)
        if method == "grpo":
            job.settings = settings | {"num_generations": size, "max_completion_length": most}
            job.samples = drawn_tokens(work, job.model, len(records) * size, most, metrics["length"])
        watcher = Watcher(keeps_gradients=True)
        loss = trainer_for(job, folder, watcher).train().training_loss
    # Adam's first moment moves a tenth of the way to each gradient.
    ours = {key: (after[f"first/{key}"].double() - 0.9 * before[f"first/{key}"].double()) / 0.1 for key in watcher.gradients}
    norm = sum(own.double().square().sum() for own in watcher.gradients.values()) ** 0.5
    distance = sum((ours[key] - own).square().sum() for key, own in watcher.gradients.items()) ** 0.5
    return {"method": method, "flags": flags.strip(), "records": records, "loss": loss, "grad_norm": float(norm),
            "differences": [abs(metrics["loss"] - loss), float(distance / norm)]}


def check(program: Path, text: str) -> None:
    pairs = preferences(passages(text, 12, 12)[:4])
    found = {name: third_step(program, name, pairs, (STUDENT, TEACHER), 1e-6) for name in CASES}
    print("| Objective | TRL's loss | Difference | Relative difference of the gradient |\n| --- | --- | --- | --- |")
    for name, case in found.items():
        print(f"| {name} | {case['loss']:.4f} | {case['differences'][0]:.0e} | {case['differences'][1]:.0e} |")
    sys.exit(0 if all(own <= 1e-4 for case in found.values() for own in case["differences"]) else "a difference is past 1e-4")


def record(program: Path) -> None:
    models = (str(ROOT / "tests/data/models/llama"), str(ROOT / "tests/data/models/mistral"))
    pairs = [{"prompt": f"Lamp {at}:", "chosen": " lit" * (at + 1), "rejected": " out" * (4 - at)} for at in range(4)]
    # The tiny models' samples are no text, so their tokens cannot be found again.
    found = [third_step(program, name, pairs, models, 1e-3) for name, (method, _, _) in CASES.items() if method != "grpo"]
    write_lines(ROOT / "tests/data/trl-steps.jsonl", [{key: own for key, own in case.items() if key != "differences"} for case in found])


def timed_records(method: str, text: str) -> Records:
    """Of even lengths, so that TRL pads little. A pair's answers have nothing in common, which would save us work."""
    texts = [["".join(words) for words in own] for own in passages(text, 24 if method == "grpo" else 40, 40)]
    pairs = [{"prompt": prompt, "chosen": answer, "rejected": other[1]} for (prompt, answer), other in pairwise(texts)]
    return records_for(method, pairs[:4 * STEPS_TIMED])


def peer(method: str, precision: str, text: str) -> None:
    from trl_peer import Job, Watcher, trainer_for

    settings: dict[str, dict[str, Any]] = {"dpo": {"precompute_ref_log_probs": True}, "grpo": {"num_generations": 8, "max_completion_length": 64}}
    job = Job(method, STUDENT, TEACHER, timed_records(method, text), 4, STEPS_TIMED, precision == "bf16", settings.get(method, {}), reward)
    with tempfile.TemporaryDirectory() as folder:
        trainer_for(job, folder, watcher := Watcher(keeps_gradients=False)).train()
    print("ends:", json.dumps(watcher.ends))


def measure(command: list[str], work: Path) -> tuple[float, float]:
    """The median seconds of a step, without the first two and the last, and the process's peak MiB."""
    process, ends, printed = subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), [], ""
    for line in process.stdout or []:
        printed += line
        if re.match(r"step \d+/\d+  loss", line):
            ends.append(time.monotonic())
        elif line.startswith("ends:"):
            ends = json.loads(line.removeprefix("ends:"))
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed:\n{printed}")
    return median(end - start for start, end in pairwise(ends[1:-1])), usage.ru_maxrss / 1024


def speed(program: Path, source: Path, methods: list[str], precisions: list[str], rounds: int) -> None:
    print("| A step of | Seconds | Speed, TRL = 1 | Peak MiB | Memory, TRL = 1 |\n| --- | --- | --- | --- | --- |")
    for method in methods:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            ours = command_for(program, work, method, timed_records(method, source.read_text()), (STUDENT, TEACHER), (8, 64))
            jobs = {f"TRL {own}": [sys.executable, __file__, "peer", own, str(source), "--only", method] for own in precisions}
            jobs |= {f"{name}, keeping freed memory": ["env", *KEEPING_MEMORY, *command] for name, command in jobs.items()}
            jobs["msamp"] = [*ours, "--steps", str(STEPS_TIMED)]
            results = [{name: measure(command, work) for name, command in jobs.items()} for _ in range(rounds)]
        found = {name: [median(result[name][at] for result in results) for at in range(2)] for name in jobs}
        fastest, leanest = (min(own[at] for name, own in found.items() if name != "msamp") for at in range(2))
        for name, (seconds, mib) in found.items():
            print(f"| {method}, {name} | {seconds:.2f} | {fastest / seconds:.2f} | {mib:.0f} | {mib / leanest:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["check", "speed", "record", "peer"])
    parser.add_argument("program", help="a built msamp, or for `peer`, which `speed` starts, TRL's precision")
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", default=["dpo", "distillation", "grpo"], help="the methods to time")
    parser.add_argument("--precisions", nargs="+", default=["f32", "bf16"], help="those of TRL to time")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    program = Path(arguments.program).resolve()
    if arguments.job == "record":
        record(program)
    elif arguments.text is None:
        parser.error("TEXT is missing")
    elif arguments.job == "check":
        check(program, arguments.text.read_text())
    elif arguments.job == "speed":
        speed(program, arguments.text.resolve(), arguments.only, arguments.precisions, arguments.rounds)
    else:
        peer(arguments.only[0], arguments.program, arguments.text.read_text())


if __name__ == "__main__":
    main()
