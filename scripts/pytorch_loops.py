#!/usr/bin/env python3
"""Writes tests/data/loops: what PyTorch and PEFT give for groups, freezing, averaging and LoRA.

It needs torch, peft and safetensors. tests/suite/loops repeats each run.
"""

import copy
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/loops"
Tensors = dict[str, torch.Tensor]


class Mlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.c = torch.nn.Linear(16, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.c(self.b(self.a(x).tanh()).tanh())


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> None:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x[:, :8].tanh()).backward()
    optimizer.step()


def named(prefix: str, model: torch.nn.Module) -> Tensors:
    return {f"{prefix}/{name}": values.clone() for name, values in model.state_dict().items()}


def gradual(model: Mlp, x: torch.Tensor) -> Tensors:
    """No decay on biases and a rate for each layer. `a` is frozen for the first four steps and `c` for the last three."""
    ratios = {"a": 0.25, "b": 0.5, "c": 1.0}
    groups = {name: {"params": [own], "lr": 0.01 * ratios[name[0]], "weight_decay": 0.5 if own.dim() == 2 else 0.0}
              for name, own in model.named_parameters()}
    optimizer = torch.optim.AdamW(list(groups.values()))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for index in range(12):
        model.a.requires_grad_(index >= 4)
        model.c.requires_grad_(index < 9)
        if index == 6:
            groups["b.weight"]["lr"] = groups["b.bias"]["lr"] = 0.02
        step(model, optimizer, x)
        average.update_parameters(model)
    return named("trained", model) | named("average", average.module)


def lora(model: Mlp, x: torch.Tensor) -> Tensors:
    """Saves adapters on `a` and `b` with the whole of `c`, and then trains them for five steps."""
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, target_modules=["a", "b"], modules_to_save=["c"]))
    trained = [own for own in adapted.parameters() if own.requires_grad]
    for own in trained:
        torch.nn.init.normal_(own, std=0.1)
    adapted.save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()
    output = adapted(x).detach()
    optimizer = torch.optim.AdamW(trained, lr=0.01)
    for _ in range(5):
        step(adapted, optimizer, x)
    return {"adapted_output": output} | named("merged", adapted.merge_and_unload())


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    model, x = Mlp(), torch.randn(24, 16)
    save_file(model.state_dict(), FOLDER / "model.safetensors")
    results = gradual(copy.deepcopy(model), x) | lora(copy.deepcopy(model), x)
    save_file(results | {"x": x}, FOLDER / "reference.safetensors")


if __name__ == "__main__":
    main()
