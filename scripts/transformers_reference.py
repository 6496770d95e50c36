#!/usr/bin/env python3
"""Records what transformers computes, for the tests of the finetune example.

    transformers_reference.py tiny tests/data/models     makes the tiny random models and their references
    transformers_reference.py model ID_OR_DIR FILE       writes the reference of a real model, or of an output folder
"""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM

TEXT = Path(__file__).parent.parent / "examples/finetune/data/lighthouse.txt"
MESSAGES = [
    {"role": "user", "content": "Is the lamp lit? "},
    {"role": "assistant", "content": "It burned all night."},
    {"role": "user", "content": "And the café, 灯台?"},
    {"role": "assistant", "content": " All is well."},
]
TOOLS = [{"type": "function", "function": {"name": "ring", "description": "<é>", "parameters": {"z": [1, 2.5], "a": {}}}}]
TEMPLATE = """{{ bos_token }}
{% if tools %}{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
{{ message.role.upper() }}:
{% generation %}{{ message['content'].strip() }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:
{% endif %}"""
SIZES = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
         "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def reference(name: str) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapter = Path(name) / "adapter_config.json"
    if adapter.exists() and not any("lora_B" in key and value.any() for key, value in model.named_parameters()):
        sys.exit("PEFT loaded no trained adapter")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    document = tokenizer(TEXT.read_text()[:2000].rstrip() + "\n").input_ids
    ids = torch.tensor([document[:40]])
    with torch.no_grad():
        output = model(ids, labels=ids)
    chat = tokenizer.apply_chat_template(MESSAGES, tools=TOOLS, return_dict=False)
    logits = [round(x, 6) for x in output.logits[0, -1].tolist()]
    return {"document": document, "logits": logits, "loss": output.loss.item(),
            "record": json.dumps({"messages": MESSAGES, "tools": TOOLS}), "chat": chat}


def tiny_tokenizer() -> transformers.PreTrainedTokenizerFast:
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(TEXT)], vocab_size=SIZES["vocab_size"], special_tokens=["<s>", "</s>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(bpe.to_str())
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def make_tiny(root: Path) -> None:
    configs = {
        "llama": transformers.LlamaConfig(tie_word_embeddings=True, **SIZES),
        "llama3": transformers.LlamaConfig(head_dim=8, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True, **SIZES),
        "qwen2": transformers.Qwen2Config(**SIZES),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        model, folder = AutoModelForCausalLM.from_config(config), root / name
        for vector in (value for value in model.parameters() if value.dim() == 1):
            vector.data += 0.3 * torch.randn_like(vector)
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB" if name == "llama3" else "1GB")
        tiny_tokenizer().save_pretrained(folder)
        (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
        (folder / "reference.json").write_text(json.dumps(reference(str(folder))))


def main() -> None:
    match sys.argv[1:]:
        case ["tiny", root]:
            make_tiny(Path(root))
        case ["model", name, file]:
            Path(file).write_text(json.dumps(reference(name)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
