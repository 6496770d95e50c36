#!/usr/bin/env python3
"""What training on a four-bit file, and for one, gains on SmolLM2-135M. llama.cpp scores every loss.

Usage: four_bits.py TEXT_FILE WORK_FOLDER [STEPS]

It needs msamp, llama-quantize and llama-perplexity on the PATH. Each run has the program's default rate and schedule,
and one core. What is finished stays in WORK_FOLDER, so a stopped comparison goes on. It fails if a target is missed.
"""

import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_CHARACTERS = 40_000
RUNS = {
    "full": f"--model {MODEL}",
    "full-rounded": f"--model {MODEL} --quantize-for q4_0",
    "lora": f"--model {MODEL} --lora-rank 8",
    "lora-on-file": "--model base-Q4_K_M.gguf --lora-rank 8",
    "lora-rounded": f"--model {MODEL} --lora-rank 8 --quantize-for q4_0",
}


def run(command: str, threads: int | None = None) -> str:
    variables = os.environ | ({"RAYON_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command.split(), env=variables, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def export(model: str, kind: str) -> str:
    """`kind` is a --gguf-type, or `lora`."""
    path = f"{Path(model).name}-{kind}.gguf"
    if not Path(path).exists():
        run(f"msamp export {model} --output {path} --format " + ("gguf-lora" if kind == "lora" else f"gguf --gguf-type {kind}"))
    return path


def loss(model: str, adapter: str | None = None) -> float:
    """In nats a token."""
    log = Path(f"{model}+{adapter}.log")
    if not log.exists():
        log.write_text(run(f"llama-perplexity -m {model} -f test.txt -c 128 --no-escape" + (f" --lora {adapter}" if adapter else "")))
    return math.log(float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.read_text())[0]))


def train(name: str, steps: int) -> None:
    if not list(Path(f"{name}-{steps}").glob("*model.safetensors")):
        job = f"--data train.txt --eval-data short.txt --steps {steps} --sample-tokens 0 --output {name}-{steps} --overwrite"
        run(f"msamp finetune {RUNS[name]} {job}", threads=1)


def damage_gone(plain: str, rounded: str) -> float:
    exact, afterwards, through = loss(export(plain, "f16")), loss(export(plain, "q4_0")), loss(export(rounded, "q4_0"))
    share = (afterwards - through) / (afterwards - exact)
    print(f"{plain}: {exact:.4f} in F16, {afterwards:.4f} rounded afterwards, {through:.4f} with --quantize-for: {share:.0%} of the damage is gone")
    return share


def main() -> None:
    text, steps = Path(sys.argv[1]).read_text(), int(sys.argv[3]) if len(sys.argv) > 3 else 100
    Path(sys.argv[2]).mkdir(exist_ok=True)
    os.chdir(sys.argv[2])
    for name, part in {"train": text[:-HELD_OUT_CHARACTERS], "test": text[-HELD_OUT_CHARACTERS:], "short": text[-2000:]}.items():
        Path(f"{name}.txt").write_text(part)
    original = export(MODEL, "f16")
    run(f"llama-quantize {original} base-Q4_K_M.gguf Q4_K_M")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda name: train(name, steps), RUNS if steps == 100 else ["full", "full-rounded"]))

    gone = damage_gone(f"full-{steps}", f"full-rounded-{steps}")
    if steps != 100:
        return
    damage_gone("lora-100", "lora-rounded-100")
    gains = []
    for base, name in [(original, "lora-100"), ("base-Q4_K_M.gguf", "lora-on-file-100")]:
        before, after = loss(base), loss(base, export(name, "lora"))
        gains.append(before - after)
        print(f"{name}: from {before:.4f} to {after:.4f} with --lora, a gain of {gains[-1]:.4f}")
    print(f"lora-on-file-100: {loss(export('lora-on-file-100', 'f16')):.4f} merged in F16, {loss(export('lora-on-file-100', 'q4_k_m')):.4f} in Q4_K_M")
    ratio = math.exp(loss(export(MODEL, "q4_k_m")) - loss("base-Q4_K_M.gguf"))
    print(f"The perplexity of our Q4_K_M, with llama-quantize's as 1: {ratio:.4f}")
    sys.exit(0 if gone >= 0.55 and gains[1] >= gains[0] and abs(ratio - 1) <= 0.01 else "a target is missed")


if __name__ == "__main__":
    main()
