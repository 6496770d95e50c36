#!/usr/bin/env python3
"""Runs the benchmarks beside PyTorch, and prints the tables of docs/performance.md.

Each job is a process of its own. The jobs of a section take turns, and every figure is the median
of the rounds. Run it on an idle Linux machine, with a Python that has torch, transformers and
matplotlib.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
Figures = dict[str, float]
Jobs = dict[str, list[str]]


def build(targets: list[str]) -> dict[str, str]:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *targets]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    return {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}


def run(command: list[str]) -> Figures:
    """The JSON that the job prints last, if any, and its peak resident memory."""
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        last = process.stdout.read().splitlines()[-1:] if process.stdout else []
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return (json.loads(last[0]) if last and last[0].startswith("{") else {}) | {"mib": usage.ru_maxrss / 1024}


def measure(jobs: Jobs, rounds: int) -> dict[str, Figures]:
    results = [{name: run(command) for name, command in jobs.items()} for _ in range(rounds)]
    print(json.dumps(results), file=sys.stderr)
    return {name: {key: median(result[name][key] for result in results) for key in results[0][name]} for name in jobs}


def table(header: list[str], rows: list[list[str]]) -> None:
    print("".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]), flush=True)


def draw(path: Path, found: dict[str, Figures]) -> None:
    from matplotlib import pyplot

    names = ["Plain candle", "PyTorch f32", "O1", "O2", "O2, recompute"]
    colours = ["#0072b2" if name.startswith("O") else "#999999" for name in names]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, 2, figsize=(8, 2.2), sharey=True, layout="constrained")
    for axis, (title, key, unit) in zip(axes, [("Seconds a step", "seconds_per_step", 1), ("Peak memory, GiB", "mib", 1024)]):
        axis.bar_label(axis.barh(names, [found[name][key] / unit for name in names], color=colours), fmt="%.1f", padding=3)
        axis.set(title=title, xticks=[], frame_on=False)
        axis.tick_params(length=0)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


class Sections:
    def __init__(self, peer: Path, rounds: int, chart: Path | None) -> None:
        self.programs, self.rounds = build(["--bench", "speed", "--bench", "memory", "--example", "finetune"]), rounds
        self.peer, self.chart = [sys.executable, str(peer)], chart

    def speed(self, words: str, threads: int | None = None) -> list[str]:
        limit = ["env", f"RAYON_NUM_THREADS={threads}"] if threads else []
        return [*limit, self.programs["speed"], *words.split()]

    def step(self) -> None:
        jobs = {"PyTorch f32": [*self.peer, "finetune"], "Peak": self.speed("peak")}
        modes = {"O2": "o2", "O2, recompute": "o2 --recompute", "O2, exact GEMM": "o2 --exact", "O1": "o1",
                 "msamp, f32": "f32", "Plain candle": "candle"}
        jobs |= {name: self.speed(f"finetune {mode} --runs 3") for name, mode in modes.items()}
        found = measure(jobs | {"O2, AVX2 only": ["env", "MSAMP_KERNELS=avx2", *jobs["O2"]]}, self.rounds)
        peak = found.pop("Peak")["gflops"]
        torch, candle = found["PyTorch f32"], found["Plain candle"]
        table(["", "Seconds", "Speed, PyTorch = 1", "Speed, candle = 1", f"Share of {peak:.0f} GFLOP/s", "Peak MiB", "Memory, candle = 1"], [
            [name, f"{(seconds := row['seconds_per_step']):.2f}", f"{torch['seconds_per_step'] / seconds:.2f}",
             f"{candle['seconds_per_step'] / seconds:.2f}", f"{413 / seconds / peak:.0%}", f"{row['mib']:.0f}", f"{row['mib'] / candle['mib']:.3f}"]
            for name, row in found.items()])
        if self.chart:
            draw(self.chart, found)

    def recipes(self) -> None:
        jobs = {recipe: self.speed(f"finetune o2 --runs 3 --recipe {recipe}") for recipe in ("per-tensor", "per-row")}
        found = measure(jobs, 2 * self.rounds - 1)
        table(["Recipe", "Step time, per-tensor = 1", "Peak MiB"], [
            [recipe, f"{row['seconds_per_step'] / found['per-tensor']['seconds_per_step']:.2f}", f"{row['mib']:.0f}"]
            for recipe, row in found.items()])

    def example(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            base = [self.programs["finetune"], "--output", folder, "--overwrite", "--steps", "4", "--save-every", "2", "--sample-tokens", "2"]
            variants = ["--opt-level O2", "--recompute", "--recompute --second-moment-8bit", "--recompute --lora-rank 8"]
            found = measure({flags: base + flags.split() for flags in variants}, 1)
        table(["`finetune`", "Peak MiB"], [[f"`{flags}`", f"{row['mib']:.0f}"] for flags, row in found.items()])

    def layer(self) -> None:
        found = measure({"ours": self.speed("linear"), "torch": [*self.peer, "linear"], "exact": self.speed("linear --exact"),
                         "step": self.speed("optimizer"), "torch step": [*self.peer, "optimizer"]}, 2 * self.rounds - 1)
        ours, torch, exact = found["ours"], found["torch"], found["exact"]
        step, torch_step = found["step"]["ns_per_param"], found["torch step"]["ns_per_param"]
        table(["Work", "msamp", "PyTorch f32", "Speed-up", "With the exact GEMM"], [
            *([f"Linear, {shape}", f"{ours[shape]:.1f} ms", f"{torch[shape]:.1f} ms", f"{torch[shape] / ours[shape]:.2f}", f"{torch[shape] / exact[shape]:.2f}"]
              for shape in torch if shape != "mib"),
            ["O2 step, 2^25 parameters", f"{step:.2f} ns each", f"{torch_step:.2f} ns each", f"{torch_step / step:.2f}", ""]])

    def pairs(self, job: str, header: list[str]) -> None:
        found = measure({job: self.speed(job)}, 2 * self.rounds - 1)[job]
        names = [key.removesuffix(" fused") for key in found if key.endswith(" fused")]
        table(["Op", *header, "Speed-up"], [
            [f"`{name}`", f"{(fused := found[f'{name} fused']):.2f}", f"{(composed := found[f'{name} composed']):.2f}", f"{composed / fused:.1f}"]
            for name in names])

    def ops(self) -> None:
        self.pairs("ops", ["Fused, ms", "Composed, ms"])

    def stand_ins(self) -> None:
        self.pairs("stand-ins", ["`nn::ops`, ms", "candle, ms"])

    def check(self) -> None:
        found = measure({"Before `initialize`": self.speed("check"), "At O2": self.speed("check --fp8")}, 1)
        table(["`check_gradients`", "Seconds", "Losses computed", "Variables confirmed", "Peak MiB"], [
            [name, *(f"{row[key]:.0f}" for key in ("seconds", "losses", "right", "mib"))] for name, row in found.items()])

    def scaling(self) -> None:
        small = "finetune o2 --runs 3 --layers 3 --batch"
        found = measure({"one": self.speed(f"{small} 4", 1), "two": self.speed(f"{small} 4", 2), "fma one": self.speed("peak", 1), "fma two": self.speed("peak", 2),
                         "parameters": self.speed("finetune o2 --runs 3 --layers 30 --batch 4"), "tokens": self.speed(f"{small} 40"),
                         "tensors": self.speed("tensors")}, 2 * self.rounds - 1)
        time, tensors = {name: row.get("seconds_per_step", 0.0) for name, row in found.items()}, found["tensors"]
        ratios = {
            "Speed of a step on two threads against one": time["one"] / time["two"],
            "The same for a pure FMA loop": found["fma two"]["gflops"] / found["fma one"]["gflops"],
            **{f"Time at ten times the {what}": time[what] / time["two"] for what in ("parameters", "tokens")},
            **{f"Memory at ten times the {what}": found[what]["mib"] / found["two"]["mib"] for what in ("parameters", "tokens")},
            **{f"Step time of 2,000 tensors of 512 values against one tensor, {level}": tensors[f"many_{level}"] / tensors[f"one_{level}"] for level in ("f32", "o2")},
            "Lazy step of 512 rows, at ten times the table": tensors["lazy_large"] / tensors["lazy_small"],
            "The same step without `lazy_mode`": tensors["eager_large"] / tensors["lazy_large"],
        }
        table(["", "Ratio"], [[name, f"{ratio:.2f}"] for name, ratio in ratios.items()])

    def heap(self) -> None:
        found = run([self.programs["memory"]])
        labels = {"o1": "Bytes a weight, O1", "o2": "Bytes a weight, O2", "o2_8bit": "Bytes a weight, O2 with `second_moment_8bit`",
                  "attention_128": "MiB for attention over 128 tokens", "attention_1280": "MiB for attention over 1,280 tokens"}
        table(["", "Live heap"], [[label, f"{found[key]:.2f}"] for key, label in labels.items()])


def main() -> None:
    names = ["step", "recipes", "example", "layer", "ops", "stand_ins", "check", "scaling", "heap"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the sections to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, default=ROOT / "benches/torch_peer.py", help="the script that times PyTorch")
    parser.add_argument("--chart", type=Path, help="where to draw the step section, as SVG")
    arguments = parser.parse_args()
    sections = Sections(arguments.peer, arguments.rounds, arguments.chart)
    for name in arguments.only:
        section: Callable[[], None] = getattr(sections, name)
        section()


if __name__ == "__main__":
    main()
