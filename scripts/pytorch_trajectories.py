#!/usr/bin/env python3
"""Prints tests/data/pytorch-trajectories.json: what PyTorch's Adam does under each option."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adafactor, Adam, AdamW, Optimizer, SparseAdam, lr_scheduler

STEPS = 12
SHAPES = {"bias": (4,), "weight": (3, 4)}
COMMON: dict[str, Any] = {"lr": 0.05, "betas": (0.8, 0.7), "eps": 1e-8}

Tensors = dict[str, torch.Tensor]


def draw(scale: float) -> Tensors:
    return {name: (torch.randn(shape) * scale).round(decimals=3) for name, shape in SHAPES.items()}


def flat(tensors: Tensors) -> list[float]:
    return [float(f"{x:.8g}") for name in SHAPES for x in tensors[name].flatten().tolist()]


def without_bias_correction(weights: Tensors) -> Optimizer:
    """PyTorch has no such switch, but after enough steps both corrections are 1."""
    optimizer = Adam(weights.values(), **COMMON)
    for weight in weights.values():
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(1e4), **moments}
    return optimizer


def grouped(weights: Tensors) -> Optimizer:
    own = {"params": [weights["bias"]], "lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.0}
    return AdamW([{"params": [weights["weight"]]}, own], weight_decay=0.3, **COMMON)


OPTIMIZERS: dict[str, Callable[[Tensors], Optimizer]] = {
    "l2": lambda w: Adam(w.values(), weight_decay=0.9, **COMMON),
    "decoupled": lambda w: AdamW(w.values(), weight_decay=0.3, **COMMON),
    "amsgrad": lambda w: Adam(w.values(), amsgrad=True, **COMMON),
    "maximize": lambda w: Adam(w.values(), maximize=True, **COMMON),
    "amsgrad_maximize_l2": lambda w: Adam(w.values(), amsgrad=True, maximize=True, weight_decay=0.9, **COMMON),
    "no_bias_correction": without_bias_correction,
    "groups": grouped,
    "no_momentum": lambda w: Adam(w.values(), **COMMON | {"betas": (0.0, 0.7)}),
    # A plain mean of the squares, no clipping, and a rate of 0.05 whatever the weights' size.
    "adafactor": lambda w: Adafactor(w.values(), lr=5e-5, beta2_decay=-1.0, eps=(1e-15, 1e3), d=1e9),
    "lazy": lambda w: SparseAdam(w.values(), **COMMON),
}


def scheduler(case: str, optimizer: Optimizer) -> lr_scheduler.LRScheduler:
    if case not in ("linear", "cosine"):
        return lr_scheduler.ConstantLR(optimizer, factor=1.0)
    warmup = lr_scheduler.LinearLR(optimizer, 1 / 4, 1.0, total_iters=3)
    if case == "linear":
        decay: lr_scheduler.LRScheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=STEPS - 4)
    else:
        decay = lr_scheduler.CosineAnnealingLR(optimizer, STEPS - 4, eta_min=0.1 * COMMON["lr"])
    return lr_scheduler.SequentialLR(optimizer, [warmup, decay], milestones=[4])


def trajectory(case: str, start: Tensors, gradients: list[Tensors]) -> list[list[float]]:
    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = OPTIMIZERS.get(case, lambda w: Adam(w.values(), **COMMON))(weights)
    schedule, rows = scheduler(case, optimizer), []
    for step, gradient in enumerate(gradients):
        for name, weight in weights.items():
            weight.grad = gradient[name].clone()
        if case in ("lazy", "sparse"):
            weights["weight"].grad[step % 3] = 0
        if case == "lazy":
            for weight in weights.values():
                weight.grad = weight.grad.to_sparse(1)
        if case == "late_gradient" and step < 6:
            weights["weight"].grad = None
        if case == "clip":
            torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
        schedule.step()
        rows.append(flat(weights))
    return rows[2::3]


def main() -> None:
    torch.manual_seed(0)
    # Shrinking gradients make AMSGrad's maximum, and clipping, matter.
    start, gradients = draw(1.0), [draw(2.0 * 0.7**step) for step in range(STEPS)]
    cases = ["plain", "clip", "linear", "cosine", "sparse", "late_gradient", *OPTIMIZERS]
    print(json.dumps({
        "torch": torch.__version__.split("+")[0],
        "start": flat(start),
        "gradients": [flat(gradient) for gradient in gradients],
        "after_every_third_step": {case: trajectory(case, start, gradients) for case in cases},
    }))


if __name__ == "__main__":
    main()
