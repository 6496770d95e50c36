#!/usr/bin/env python3
"""PyTorch's side of benches/compare.py: `torch_peer.py linear|optimizer|finetune` prints JSON."""

import json
import sys
import timeit
from collections.abc import Callable
from statistics import median

import torch


def seconds(work: Callable[[], object], runs: int) -> float:
    """The median of `runs` timings, after two to warm up."""
    return median(timeit.repeat(work, number=1, repeat=runs + 2)[2:])


def time_linear(rows: int, inputs: int, outputs: int) -> float:
    x, weight = (torch.randn(count, inputs).requires_grad_() for count in (rows, outputs))
    dy = torch.randn(rows, outputs)
    return seconds(lambda: torch.autograd.grad(torch.nn.functional.linear(x, weight), [x, weight], dy), 9)


def linear() -> dict[str, float]:
    shapes = ["512x576x1536", "1024x2048x2048", "16x4096x4096"]
    return {shape: 1e3 * time_linear(*map(int, shape.split("x"))) for shape in shapes}


def optimizer() -> dict[str, float]:
    values = torch.empty(8192, 4096).normal_(std=0.02).requires_grad_()
    values.grad = torch.empty_like(values).normal_(std=1e-3)
    return {"ns_per_param": 1e9 * seconds(torch.optim.AdamW([values], fused=True).step, 7) / 2**25}


def finetune() -> dict[str, float]:
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llama = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
    fused = torch.optim.AdamW(llama.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(llama.config.vocab_size, (4, 128))

    def train_once() -> None:
        llama(input_ids=tokens, labels=tokens).loss.backward()
        fused.step()
        llama.zero_grad()

    return {"seconds_per_step": seconds(train_once, 3)}


if __name__ == "__main__":
    print(json.dumps({"linear": linear, "optimizer": optimizer, "finetune": finetune}[sys.argv[1]]()))
