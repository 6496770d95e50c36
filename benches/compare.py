#!/usr/bin/env python3
"""Runs the benchmarks beside PyTorch, and prints the tables of docs/performance.md.

Each job is a process of its own. The jobs of a section take turns, and every figure is the median
of the rounds. Run it on an idle Linux machine, with a Python that has torch, transformers, peft
and matplotlib. If llama.cpp is on the path, generation is timed beside it too. The sections of four
bits need it, and bitsandbytes, accelerate and gguf.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE_MODEL = "HuggingFaceTB/SmolLM3-3B"
OWN_PEER = [sys.executable, str(ROOT / "benches/torch_peer.py")]
Figures = dict[str, float]
Jobs = dict[str, list[str]]


def build(targets: list[str]) -> dict[str, str]:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *targets]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    return {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}


def run(command: list[str]) -> Figures:
    """The JSON that the job prints last, if any, the program's estimate of its memory, and its peak resident memory."""
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        printed = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    figures = json.loads(last) if (last := printed.strip().rpartition("\n")[2]).startswith("{") else {}
    if estimate := re.search(r"^memory: about (\S+) GiB", printed, re.MULTILINE):
        figures["estimate"] = float(estimate[1])
    return figures | {"mib": usage.ru_maxrss / 1024}


def measure(jobs: Jobs, rounds: int) -> dict[str, Figures]:
    results = [{name: run(command) for name, command in jobs.items()} for _ in range(rounds)]
    print(json.dumps(results), file=sys.stderr)
    return {name: {key: median(result[name][key] for result in results) for key in results[0][name]} for name in jobs}


def table(header: list[str], rows: list[list[str]]) -> None:
    print("".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]), flush=True)


def draw(path: Path, found: dict[str, Figures]) -> None:
    from matplotlib import pyplot

    shown = ["PyTorch autocast", "PyTorch f32", "LoRA, PyTorch f32", "O2, per-tensor", "O2, int8", "LoRA, O2, int8"]
    names = [name for name in shown if name in found]
    colours = ["#999999" if "PyTorch" in name else "#0072b2" for name in names]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, 2, figsize=(8, 2.8), sharey=True, layout="constrained")
    for axis, (title, key, unit) in zip(axes, [("Seconds a step", "seconds_per_step", 1), ("Peak memory, GiB", "mib", 1024)]):
        axis.bar_label(axis.barh(names, [found[name][key] / unit for name in names], color=colours), fmt="%.1f", padding=3)
        axis.set(title=title, xticks=[], frame_on=False)
        axis.tick_params(length=0)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


class Sections:
    def __init__(self, peer: Path, rounds: int, chart: Path | None, text: Path | None) -> None:
        self.programs, self.rounds = build(["--bench", "speed", "--bench", "memory", "--bin", "msamp"]), rounds
        self.peer, self.chart, self.text = [sys.executable, str(peer)], chart, ["--text", str(text)] if text else []

    def speed(self, words: str, threads: int | None = None) -> list[str]:
        limit = ["env", f"RAYON_NUM_THREADS={threads}"] if threads else []
        return [*limit, self.programs["speed"], *words.split(), *(self.text if words.startswith("finetune") else [])]

    @cached_property
    def precisions(self) -> list[str]:
        """PyTorch's that could be its fastest. Without instructions for BF16, a step in that takes minutes."""
        ratio = run([*OWN_PEER, "bf16_cost"])["ratio"]
        print(f"A Linear takes PyTorch {ratio:.1f} times as long in BF16 as in f32.\n")
        return ["f32", "autocast"] if ratio < 3 else ["f32"]

    def beside_pytorch(self, shape: str, ours: dict[str, str], model: str = MODEL, is_lora: bool = False) -> dict[str, Figures]:
        """Prints the steps of one shape, BATCHxTOKENS, against the faster of PyTorch's f32 and autocast."""
        (batch, tokens), (label, extra) = shape.split("x"), ("LoRA, ", "+lora") if is_lora else ("", "")
        peers = {f"{label}PyTorch {kind}": [*self.peer, "finetune", model, kind + extra, shape] for kind in self.precisions}
        jobs = {label + name: self.speed(f"finetune {flags} --batch {batch} --tokens {tokens}") for name, flags in ours.items()}
        found = measure(peers | jobs, self.rounds)
        peer = min((found[name] for name in peers), key=lambda row: row["seconds_per_step"])
        table([f"{batch} x {int(tokens):,} tokens", "Seconds", "Speed, PyTorch = 1", "Peak MiB", "Memory, PyTorch = 1"], [
            [name, f"{(seconds := row['seconds_per_step']):.2f}", f"{peer['seconds_per_step'] / seconds:.2f}",
             f"{row['mib']:.0f}", f"{row['mib'] / peer['mib']:.2f}"]
            for name, row in found.items()])
        return found

    def step(self) -> None:
        found = self.beside_pytorch("4x128", {"O2, int8": "o2 --recipe int8", "O2, per-tensor": "o2 --recipe per-tensor"})
        found |= self.beside_pytorch("4x128", {"O2, int8": "o2 --recipe int8 --lora-rank 8"}, is_lora=True)
        if self.chart:
            draw(self.chart, found)

    def variants(self) -> None:
        variants = {"O2, int8, recompute": "o2 --recipe int8 --recompute", "O1, int8": "o1 --recipe int8",
                    "O2, per-row": "o2 --recipe per-row", "O2, exact GEMM": "o2 --exact", "msamp, f32": "f32", "Plain candle": "candle"}
        self.beside_pytorch("4x128", {name: f"{flags} --runs 3" for name, flags in variants.items()})

    def long(self) -> None:
        self.beside_pytorch("1x2048", {"O2, int8": "o2 --recipe int8 --runs 3"})

    def wide(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            run([*OWN_PEER, "shorten", WIDE_MODEL, "3", folder])
            self.beside_pytorch("1x512", {"O2, int8": f"o2 --recipe int8 --runs 3 --model {WIDE_MODEL} --layers 3"}, folder)

    def context(self) -> None:
        found = run(self.speed("finetune o2 --recipe int8 --lora-rank 8 --recompute --batch 1 --tokens 8192 --runs 1"))
        table(["1 x 8,192 tokens", "Seconds", "Peak MiB"], [["LoRA, O2, int8, recompute", f"{found['seconds_per_step']:.0f}", f"{found['mib']:.0f}"]])

    def llama_cpp(self, kind: str) -> Figures:
        """The figures of `speed generate`, from a GGUF file of that type."""
        with tempfile.TemporaryDirectory() as folder:
            run([self.programs["msamp"], "export", MODEL, "--format", "gguf", "--gguf-type", kind, "--output", f"{folder}/model.gguf"])

            def bench(prompt: int, streams: str) -> list[Figures]:
                flags = f"-m {folder}/model.gguf -t {os.cpu_count()} -c 8192 -npp {prompt} -ntg 32 -npl {streams} --output-format jsonl"
                printed = subprocess.run(["llama-batched-bench", *flags.split()], capture_output=True, text=True, check=True)
                return [json.loads(line) for line in (printed.stdout + printed.stderr).splitlines() if line.startswith("{")]

            (one, many), (late,) = bench(16, "1,16"), bench(2048, "1")
        return {"one": one["speed_tg"], "many": many["speed_tg"], "late": late["speed_tg"], "prompt": late["speed_pp"]}

    def generation(self) -> None:
        found = measure({"msamp, f32": self.speed("generate --rounds 9"), "transformers, f32": [*OWN_PEER, "generate", MODEL]}, 1)
        if shutil.which("llama-batched-bench"):
            found |= {f"llama.cpp, {kind.upper()}": self.llama_cpp(kind) for kind in ("q8_0", "f16")}
        table(["Tokens a second", "One stream", "16 streams", "One, after 2,048 tokens", "A prompt of 2,048"],
              [[name, *(f"{row[key]:.0f}" for key in ("one", "many", "late", "prompt"))] for name, row in found.items()])
        labels = {"read_gb_per_second": "A plain read, GB a second", "share_of_bandwidth": "One stream's reading of its weights, a plain read = 1",
                  "many_over_one": "Tokens a second of 16 streams, one stream = 1", "late_over_start": "A token's time after 2,048 tokens, at the start = 1"}
        table(["msamp", "Median"], [[label, f"{found['msamp, f32'][key]:.2f}"] for key, label in labels.items()])

    def gguf(self, model: str, kind: str, folder: str) -> str:
        run([self.programs["msamp"], "export", model, "--format", "gguf", "--gguf-type", kind, "--output", path := f"{folder}/{kind}.gguf"])
        return path

    def qlora(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            jobs = {f"PEFT on NF4, {kind}": [*OWN_PEER, "qlora", MODEL, kind, "4x128"] for kind in ["f32", "bf16"][:len(self.precisions)]}
            ours = {f"msamp on {kind.upper()}": self.speed(f"finetune o2 --lora-rank 8 --model {self.gguf(MODEL, kind, folder)}") for kind in ("q4_k_m", "q4_0")}
            found = measure(jobs | ours, self.rounds)
        peer = min(found[name]["seconds_per_step"] for name in jobs)
        table(["LoRA, 4 x 128 tokens", "Seconds", "Speed, PEFT = 1", "Peak MiB"], [
            [name, f"{row['seconds_per_step']:.2f}", f"{peer / row['seconds_per_step']:.2f}", f"{row['mib']:.0f}"] for name, row in found.items()])

    def gguf_generation(self) -> None:
        def llama_bench(path: str, tokens: int) -> float:
            printed = subprocess.check_output(f"llama-bench -m {path} -t {os.cpu_count()} -p 0 -n {tokens} -r 2 -o json".split(), stderr=subprocess.DEVNULL)
            return float(json.loads(printed)[0]["avg_ts"])

        rows = []
        for model, tokens in [(MODEL, 64), (WIDE_MODEL, 16)]:
            for kind in ("q8_0", "q4_k_m", "q4_0"):
                with tempfile.TemporaryDirectory() as folder:
                    path = self.gguf(model, kind, folder)
                    rounds = [(run(self.speed(f"stream {path} --tokens {tokens} --runs 2"))["tokens_per_second"], llama_bench(path, tokens)) for _ in range(self.rounds)]
                ours, theirs = map(median, zip(*rounds))
                rows.append([f"{model.split('/')[1]}, {kind.upper()}", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
        table(["One stream, tokens a second", "msamp", "llama.cpp", "Ratio"], rows)

    def gguf_memory(self) -> None:
        """Whole runs of the program, with its own estimate."""
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            wide, large = self.gguf(WIDE_MODEL, "q4_k_m", folder), f"{folder}/large.gguf"
            run([sys.executable, str(ROOT / "benches/random_gguf.py"), wide, large])
            text = ROOT / "cli/src/data/lighthouse.txt"
            Path(folder, "held-out.txt").write_text(text.read_text()[:3000])
            flags = f"--lora-rank 8 --recompute --batch-size 1 --seq-len 512 --steps 2 --sample-tokens 2 --lr 1e-5 --output {folder}/run --overwrite"
            data = ["--data", str(text), "--eval-data", f"{folder}/held-out.txt"]
            for name, path in [("SmolLM3-3B", wide), ("Llama-3.1-8B's shapes", large)]:
                found = run([self.programs["msamp"], "finetune", "--model", path, *flags.split(), *data])
                rows.append([name, *(f"{size:.2f}" for size in (os.path.getsize(path) / 2**30, found["mib"] / 1024, found["estimate"]))])
        table(["LoRA on Q4_K_M, 1 x 512 tokens, `--recompute`", "The file, GiB", "Peak, GiB", "Estimate, GiB"], rows)

    def lean(self) -> None:
        heap = run([self.programs["memory"]])
        rows = {"o2": "", "no_momentum": "--beta1 0", "in_backward": "--step-in-backward", "factored": "--factored",
                "factored_no_momentum": "--factored --beta1 0", "all_three": "--factored --beta1 0 --step-in-backward"}
        time = run(self.speed("lean"))
        table(["`finetune`", "Bytes a weight", "Step time, O2 = 1"],
              [[f"`{flags}`" if flags else "O2", f"{heap[key]:.2f}", f"{time[key]:.2f}"] for key, flags in rows.items()])

    def loops(self) -> None:
        time = run(self.speed("loops"))
        labels = {"backward_step": "`backward_step`", "clip_grad_norm": "`msamp::backward`, `clip_grad_norm`, `step`",
                  "plain": "`loss.backward()`, `step`", "by_hand": "`loss.backward()`, clipping by hand, `step`"}
        table(["Loop", "Step time, `backward_step` = 1"], [[label, f"{time[key]:.2f}"] for key, label in labels.items()])

    def against(self, other: Path) -> None:
        """Compares with another build, over enough rounds to see a few percent."""
        builds = {"This build": self.programs["speed"], "The other": str(other)}
        found = measure({name: [program, "finetune", "o2", "--runs", "7"] for name, program in builds.items()}, 3 * self.rounds)
        table(["Step at O2", "Seconds"], [[name, f"{row['seconds_per_step']:.2f}"] for name, row in found.items()])

    def probe(self) -> None:
        found = run(self.speed("probe"))
        labels = {"config": "The head alone, by `Config::freeze`", "optimizer": "The head alone, by the optimizer's `freeze`", "unfrozen": "All"}
        table(["What trains", "Step time, a forward = 1"], [[label, f"{found[key]:.2f}"] for key, label in labels.items()])

    def avx2(self) -> None:
        limit = ["env", "MSAMP_KERNELS=avx2", "ATEN_CPU_CAPABILITY=avx2", "MKL_ENABLE_INSTRUCTIONS=AVX2", "ONEDNN_MAX_CPU_ISA=AVX2"]
        jobs = {"PyTorch f32": [*self.peer, "finetune"], "O2, per-tensor": self.speed("finetune o2 --runs 3 --recipe per-tensor"),
                "O2, int8": self.speed("finetune o2 --runs 3 --recipe int8")}
        found = measure({name: limit + job for name, job in jobs.items()}, self.rounds)
        table(["Held to AVX2", "Seconds", "Speed, PyTorch = 1"], [
            [name, f"{row['seconds_per_step']:.2f}", f"{found['PyTorch f32']['seconds_per_step'] / row['seconds_per_step']:.2f}"]
            for name, row in found.items()])

    def busy(self) -> None:
        job, rows = "finetune o2 --recipe per-tensor --runs 9 --layers 4", []
        for count in sorted({1, os.cpu_count() or 1}):
            others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
            try:
                found = measure({"default": self.speed(job), "one": self.speed(job, 1)}, 2 * self.rounds - 1)
            finally:
                for other in others:
                    other.kill()
                    other.wait()
            rows.append([str(count), f"{found['default']['seconds_per_step'] / found['one']['seconds_per_step']:.2f}"])
        table(["Other busy processes", "Step time, one thread = 1"], rows)

    def example(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            base = [self.programs["msamp"], "finetune", "--output", folder, "--overwrite", "--steps", "4", "--save-every", "2", "--sample-tokens", "2"]
            variants = ["--recompute --second-moment-8bit", "--recompute --lora-rank 8"]
            found = measure({flags: base + flags.split() for flags in variants}, 1)
        table(["`finetune`", "Peak MiB"], [[f"`{flags}`", f"{row['mib']:.0f}"] for flags, row in found.items()])

    def layer(self) -> None:
        peers = {f"PyTorch {kind}": [*self.peer, "linear", kind.lower()] for kind in ["f32", "BF16"][:len(self.precisions)]}
        found = measure({"ours": self.speed("linear"), "int8": self.speed("linear --recipe int8"), "exact": self.speed("linear --exact"),
                         **peers, "step": self.speed("optimizer"), "torch step": [*self.peer, "optimizer"]}, 2 * self.rounds - 1)
        shapes, step, torch_step = [key for key in found["ours"] if key != "mib"], found.pop("step"), found.pop("torch step")
        table(["Work", "Per tensor", "int8", "Exact GEMM", *peers], [
            *([f"Linear, {shape}, ms", *(f"{row[shape]:.1f}" for row in found.values())] for shape in shapes),
            ["O2 step, ns a parameter", f"{step['ns_per_param']:.2f}", "", "", f"{torch_step['ns_per_param']:.2f}", *[""] * (len(peers) - 1)]])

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
        # The job must outlast the second for which a few stalls halve the threads.
        small = "finetune o2 --recipe per-tensor --runs 25 --layers 3 --batch 4"
        found = measure({"one": self.speed(small, 1), "two": self.speed(small, 2), "fma one": self.speed("peak", 1), "fma two": self.speed("peak", 2),
                         "parameters": self.speed("finetune o2 --recipe per-tensor --runs 3 --layers 30 --batch 4"),
                         "tokens": self.speed("finetune o2 --recipe per-tensor --runs 3 --layers 3 --batch 40"), "tables": self.speed("tables")}, 2 * self.rounds - 1)
        time, tables = {name: row.get("seconds_per_step", 0.0) for name, row in found.items()}, found["tables"]
        ratios = {
            "Speed of a step on two threads against one": time["one"] / time["two"],
            "The same for a pure FMA loop": found["fma two"]["gflops"] / found["fma one"]["gflops"],
            **{f"Time at ten times the {what}": time[what] / time["two"] for what in ("parameters", "tokens")},
            **{f"Memory at ten times the {what}": found[what]["mib"] / found["two"]["mib"] for what in ("parameters", "tokens")},
            "Lazy step of 512 rows, at ten times the table": tables["lazy_large"] / tables["lazy_small"],
            "The same step without `lazy_mode`": tables["eager_large"] / tables["lazy_large"],
        }
        table(["", "Ratio"], [[name, f"{ratio:.2f}"] for name, ratio in ratios.items()])

    def heap(self) -> None:
        found = run([self.programs["memory"]])
        labels = {"o1": "Bytes a weight, O1", "o2": "Bytes a weight, O2", "o2_plain": "Bytes a weight, O2 after a plain `loss.backward()`",
                  "o2_8bit": "Bytes a weight, O2 with `second_moment_8bit`",
                  "attention_128": "MiB for attention over 128 tokens", "attention_1280": "MiB for attention over 1,280 tokens"}
        table(["", "Live heap"], [[label, f"{found[key]:.2f}"] for key, label in labels.items()])


def main() -> None:
    names = ["step", "variants", "long", "wide", "context", "generation", "qlora", "gguf_generation", "gguf_memory", "lean", "loops", "probe", "avx2", "busy", "example", "layer",
             "ops", "stand_ins", "check", "scaling", "heap"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the sections to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, default=ROOT / "benches/torch_peer.py", help="the script that times PyTorch")
    parser.add_argument("--text", type=Path, help="the text that the steps train on, in place of the program's short demonstration")
    parser.add_argument("--chart", type=Path, help="where to draw the step section, as SVG")
    parser.add_argument("--against", type=Path, help="only compare a step with this `speed` benchmark of another commit")
    arguments = parser.parse_args()
    sections = Sections(arguments.peer, arguments.rounds, arguments.chart, arguments.text)
    if arguments.against:
        return sections.against(arguments.against)
    for name in arguments.only:
        section: Callable[[], None] = getattr(sections, name)
        section()


if __name__ == "__main__":
    main()
