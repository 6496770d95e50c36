#!/usr/bin/env python3
"""PyTorch's side of benches/compare.py: prints one job's figures as JSON.

    torch_peer.py optimizer
    torch_peer.py linear [f32|bf16]
    torch_peer.py bf16_cost
    torch_peer.py finetune [MODEL [f32|autocast|bf16[+lora] [BATCHxTOKENS]]]
    torch_peer.py qlora MODEL f32|bf16 BATCHxTOKENS
    torch_peer.py generate MODEL
    torch_peer.py shorten MODEL BLOCKS FOLDER
"""

import json
import sys
import timeit
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

# Under autocast the weights and the optimizer's state stay in f32.
DTYPES = {"f32": torch.float32, "autocast": torch.float32, "bf16": torch.bfloat16}


def seconds(work: Callable[[], object], runs: int) -> float:
    """The median of `runs` timings, after two to warm up."""
    return median(timeit.repeat(work, number=1, repeat=runs + 2)[2:])


def time_linear(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> float:
    x, weight = (torch.randn(count, inputs, dtype=dtype).requires_grad_() for count in (rows, outputs))
    dy = torch.randn(rows, outputs, dtype=dtype)
    return seconds(lambda: torch.autograd.grad(torch.nn.functional.linear(x, weight), [x, weight], dy), 9)


def linear(precision: str = "f32") -> dict[str, float]:
    shapes = ["512x576x1536", "1024x2048x2048", "16x4096x4096"]
    return {shape: 1e3 * time_linear(*map(int, shape.split("x")), DTYPES[precision]) for shape in shapes}


def bf16_cost() -> dict[str, float]:
    """The time of one small layer in BF16, with that in f32 as one."""
    return {"ratio": time_linear(512, 576, 1536, torch.bfloat16) / time_linear(512, 576, 1536, torch.float32)}


def optimizer() -> dict[str, float]:
    values = torch.empty(8192, 4096).normal_(std=0.02).requires_grad_()
    values.grad = torch.empty_like(values).normal_(std=1e-3)
    return {"ns_per_param": 1e9 * seconds(torch.optim.AdamW([values], fused=True).step, 7) / 2**25}


def finetune(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", mode: str = "f32", shape: str = "4x128", **loading: Any) -> dict[str, float]:
    import transformers

    precision = mode.removesuffix("+lora")
    llama = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision], use_cache=False, **loading)
    tokens = torch.randint(llama.config.vocab_size, [int(size) for size in shape.split("x")])
    if mode != precision:
        from peft import LoraConfig, get_peft_model

        llama = get_peft_model(llama, LoraConfig(target_modules="all-linear", r=8, lora_alpha=16))
    fused = torch.optim.AdamW((own for own in llama.train().parameters() if own.requires_grad), lr=1e-4, fused=True)

    def train_once() -> None:
        with torch.autocast("cpu", enabled=precision == "autocast"):
            output = llama(input_ids=tokens, labels=tokens).loss
        output.backward()
        fused.step()
        llama.zero_grad()

    return {"seconds_per_step": seconds(train_once, 3)}


def qlora(name: str, precision: str, shape: str) -> dict[str, float]:
    """LoRA on bitsandbytes' NF4, with products in that precision."""
    import transformers

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPES[precision])
    return finetune(name, f"{precision}+lora", shape, quantization_config=nf4, device_map="cpu")


def generate(name: str) -> dict[str, float]:
    """Tokens a second in f32: of one stream, of 16, of one after 2,048 tokens, and of that prompt itself."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def rates(streams: int, length: int) -> tuple[float, float]:
        ids, cache = torch.randint(model.config.vocab_size, [streams, length]), transformers.DynamicCache()

        def step() -> None:
            nonlocal ids
            ids = model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

        with torch.inference_mode():
            return length / timeit.timeit(step, number=1), streams / seconds(step, 30)

    prompt, late = rates(1, 2048)
    return {"one": rates(1, 16)[1], "many": rates(16, 16)[1], "late": late, "prompt": prompt}


def shorten(name: str, blocks: str, folder: str) -> dict[str, float]:
    """Saves a random model of so many of another's blocks, with a vocabulary in proportion."""
    import transformers

    config, count = transformers.AutoConfig.from_pretrained(name), int(blocks)
    lists = {key: value[:count] for key, value in config.to_dict().items() if key in ("layer_types", "no_rope_layers")}
    tokens = {"vocab_size": config.vocab_size * count // config.num_hidden_layers, "pad_token_id": None}
    config.update(lists | tokens | {"num_hidden_layers": count})
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


if __name__ == "__main__":
    jobs: dict[str, Callable[..., dict[str, float]]] = {job.__name__: job for job in (linear, bf16_cost, optimizer, finetune, qlora, generate, shorten)}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
