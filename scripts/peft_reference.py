#!/usr/bin/env python3
"""Exchanges adapters with PEFT, on the tiny models of tests/data/models.

peft_reference.py write           has PEFT write the adapters and results in tests/data/peft
peft_reference.py check PROGRAM   trains adapters with the msamp program, and loads them in PEFT

It needs torch, transformers and peft.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
IDS = torch.tensor([[5, 3, 200, 3, 41, 7]])
ENDS = ["embed_tokens", "lm_head"]

# `llama` and `gemma3` have tied heads, `gemma3` scales its embeddings, and `llama3` has biases.
WRITTEN: dict[str, tuple[str, dict[str, Any]]] = {
    "ends": ("llama", {"target_modules": [*ENDS, "q_proj"]}),
    "dora": ("llama3", {"target_modules": [*ENDS, "v_proj", "up_proj"], "use_dora": True}),
    "scaled-dora": ("gemma3", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "patterns": (
        "llama3",
        {
            "target_modules": ["q_proj", "down_proj"],
            "rank_pattern": {"down_proj": 3, r"^model\.layers\.1\..*q_proj": 1},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 9},
            "use_rslora": True,
        },
    ),
    "modules": ("llama3", {"modules_to_save": ["lm_head", "input_layernorm", "o_proj"]}),
    "untied-table": ("gemma3", {"modules_to_save": ["embed_tokens", "k_norm"]}),
    "tied-table": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("gemma3", {"trainable_token_indices": [41, 3]}),
    "tokens-of-each": ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7, 200]}}),
    "tokens-and-head": ("llama", {"trainable_token_indices": [3], "target_modules": ["lm_head"]}),
    "other-base": ("llama", {"target_modules": ["embed_tokens"]}),
}

TRAINED = [
    ("llama", "--lora-targets embed_tokens,lm_head,q_proj"),
    ("llama3", "--lora-targets embed_tokens,lm_head,v_proj --dora --lora-dropout 0.1"),
    ("gemma3", "--lora-targets embed_tokens,up_proj --dora"),
    ("qwen2", "--lora-rank-pattern down_proj=3 --lora-rank-pattern .*_proj=1 --lora-alpha-pattern q_proj=9"),
    ("llama3", "--modules-to-save lm_head,input_layernorm,o_proj"),
    ("llama", "--modules-to-save embed_tokens"),
    ("llama", "--modules-to-save lm_head"),
    ("gemma3", "--modules-to-save embed_tokens,lm_head,k_norm"),
    ("llama", "--modules-to-save norm"),
    ("llama", "--modules-to-save layers.0.self_attn,q_proj"),
    ("llama", "--modules-to-save embed_tokens --lora-targets lm_head,q_proj"),
    ("gemma3", "--trainable-tokens 41,3,7"),
    ("mistral", "--trainable-tokens 41,3,7"),
    ("llama", "--trainable-tokens 3 --lora-targets lm_head"),
    ("llama", "--add-tokens lighthouse,<unused>"),
    ("qwen2", "--add-tokens lighthouse,<unused>"),
]


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def write_case(name: str, model: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    base = load(DATA / "models" / model)
    if name == "other-base":
        base.get_input_embeddings().weight.data[3] *= -1
    config = LoraConfig(**{"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], **settings})
    adapted = get_peft_model(base, config)
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += 0.1 * torch.randn_like(weight)

    folder = DATA / "peft" / name
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["base_model_name_or_path"] = model
    (folder / "adapter_config.json").write_text(json.dumps(saved, sort_keys=True) + "\n")

    output = adapted(IDS, labels=IDS)
    output.loss.backward()
    # PEFT's state then has each gradient under the key of its weight.
    for weight in trained:
        weight.data = weight.grad
    gradients = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    results = {key: value.clone() for key, value in gradients.items()}
    save_file({"logits": output.logits.detach(), **results}, folder / "reference.safetensors")


def check_case(program: str, model: str, flags: str, work: Path) -> float:
    """Returns how far PEFT's logits are from those of msamp's merge, as a share of what training changed."""
    base, adapter, merged = DATA / "models" / model, work / "adapter", work / "merged"
    commands = [
        ["finetune", "--model", str(base), "--output", str(adapter), "--lora-rank", "2", "--lr", "1e-2", *flags.split()],
        ["export", str(adapter), "--format", "f32", "--output", str(merged)],
    ]
    for command in commands:
        subprocess.run([program, *command, "--overwrite"], check=True, capture_output=True)
    with torch.no_grad():
        before, ours = load(base)(IDS).logits, load(merged)(IDS).logits
        grown = load(base)
        grown.resize_token_embeddings(ours.shape[-1])
        theirs = PeftModel.from_pretrained(grown, adapter)(IDS).logits
    return float((theirs - ours).norm() / (ours[..., : before.shape[-1]] - before).norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("program", nargs="?", default="msamp")
    args = parser.parse_args()
    if args.action == "write":
        shutil.rmtree(DATA / "peft", ignore_errors=True)
        for name, (model, settings) in WRITTEN.items():
            write_case(name, model, settings)
        return
    errors = []
    for model, flags in TRAINED:
        with tempfile.TemporaryDirectory() as work:
            errors.append(check_case(args.program, model, flags, Path(work)))
        print(f"{errors[-1]:.0e}  {model} {flags}")
    if not all(error < 1e-4 for error in errors):
        raise SystemExit("PEFT's logits differ")


if __name__ == "__main__":
    main()
