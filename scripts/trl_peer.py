"""TRL's trainers, set up to do the work of `msamp finetune`, for trl_compare.py."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.experimental.gkd import GKDConfig, GKDTrainer


@dataclass
class Job:
    """`method` is dpo, kto, distillation or grpo. `other` is the reference model or the teacher."""

    method: str
    model: str
    other: str
    records: list[dict[str, Any]]
    batch: int
    steps: int = 1
    bf16: bool = False
    # For the trainer's own config.
    settings: dict[str, Any] = field(default_factory=dict)
    reward: Callable[[str], float] | None = None
    # The tokens of each prompt's samples, which GRPO then takes in place of drawing its own.
    samples: dict[str, list[list[int]]] | None = None


class Watcher(TrainerCallback):
    def __init__(self, keeps_gradients: bool) -> None:
        self.keeps_gradients = keeps_gradients
        self.gradients: dict[str, torch.Tensor] = {}
        self.ends: list[float] = []

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self.keeps_gradients:
            self.gradients = {name: own.grad.clone() for name, own in model.named_parameters()}

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.monotonic())


def tokenized(record: dict[str, str], tokenizer: Any) -> dict[str, Any]:
    ids = tokenizer(record["prompt"] + record["completion"] + tokenizer.eos_token).input_ids
    start = len(tokenizer(record["prompt"]).input_ids)
    return {"prompt": record["prompt"], "input_ids": ids, "completion_mask": [int(at >= start) for at in range(len(ids))]}


def replay(samples: dict[str, list[list[int]]], prompts: list[str], trainer: Any) -> dict[str, Any]:
    left = {prompt: iter(own) for prompt, own in samples.items()}
    return {"prompt_ids": [trainer.processing_class(prompt).input_ids for prompt in prompts],
            "completion_ids": [next(left[prompt]) for prompt in prompts], "logprobs": None}


def trainer_for(job: Job, folder: str, watcher: Watcher) -> Any:
    def load(name: str, dtype: torch.dtype = torch.float32) -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    tokenizer, settings = AutoTokenizer.from_pretrained(job.model), dict(job.settings)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    group = settings.get("num_generations", 1)
    # TRL recomputes its activations by default, which is slower.
    common = {"output_dir": folder, "max_steps": job.steps, "per_device_train_batch_size": job.batch * group,
              "bf16": job.bf16, "use_cpu": True, "gradient_checkpointing": False, "optim": "adamw_torch_fused",
              "max_grad_norm": 0 if watcher.keeps_gradients else 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    records = [tokenized(record, tokenizer) for record in job.records] if job.method == "distillation" else job.records
    shared = {"model": load(job.model), "processing_class": tokenizer, "train_dataset": Dataset.from_list(records), "callbacks": [watcher]}
    if job.method in ("dpo", "kto"):
        kind, config = (trl.DPOTrainer, trl.DPOConfig) if job.method == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
        reference = None if settings.get("precompute_ref_log_probs") else load(job.other)
        return kind(ref_model=reference, args=config(**common, **settings), **shared)
    if job.method == "distillation":
        temperature, teacher = settings.pop("temperature", 1.0), load(job.other, torch.bfloat16 if job.bf16 else torch.float32)
        trainer = GKDTrainer(teacher_model=teacher, args=GKDConfig(**common, **{"lmbda": 0.0, "beta": 0.0} | settings), **shared)
        # The trainer's own temperature reaches only its samples.
        trainer.generalized_jsd_loss = partial(trainer.generalized_jsd_loss, temperature=temperature)
        return trainer

    def rewards(completions: list[str], **_: Any) -> list[float]:
        return [job.reward(text) for text in completions] if job.reward else []

    rollout = partial(replay, job.samples) if job.samples else None
    trainer = trl.GRPOTrainer(reward_funcs=rewards, rollout_func=rollout, args=trl.GRPOConfig(**common, **settings), **shared)
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(load(job.other).state_dict())
    return trainer
