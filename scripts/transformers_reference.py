#!/usr/bin/env python3
"""Records what transformers computes, for the tests of the decoder and of the program.

    transformers_reference.py tiny tests/data/models     makes the tiny random models and their references
    transformers_reference.py model ID_OR_DIR FILE       writes the reference of a real model, or of an output folder

A reference is a JSON file and, beside it, a safetensors file of the same stem.
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM

TEXT = Path(__file__).parent.parent / "cli/src/data/lighthouse.txt"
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
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
               "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}


def decoder_tensors(model: transformers.PreTrainedModel, document: list[int]) -> dict[str, torch.Tensor]:
    """A batch with every position's logits, its loss under masked labels and a small model's gradients, and greedy continuations."""
    ids = torch.tensor(document[:32]).view(2, 16)
    labels = ids.clone()
    labels[0, :5] = labels[1, 12:] = -100
    output = model(ids, labels=labels)
    gradients: dict[str, torch.Tensor] = {}
    if model.num_parameters() < 200e6 and output.loss.requires_grad:
        output.loss.backward()
        gradients = {f"gradient.{name}": value.grad for name, value in model.named_parameters() if value.grad is not None}
    # The model's own settings may have a stop token or a repetition penalty.
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=32)
    prompt = ids[:1].clone()
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt))[0, prompt.shape[1]:]
    penalised = model.generate(prompt, attention_mask=torch.ones_like(prompt), repetition_penalty=1.5)[0, prompt.shape[1]:]
    return {"ids": ids, "labels": labels, "logits": output.logits.detach(), "loss": output.loss.detach(),
            "prompt": prompt[0], "generated": generated, "penalised": penalised, **gradients}


def write_reference(name: str, file: Path) -> None:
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
    file.write_text(json.dumps({"document": document, "logits": logits, "loss": output.loss.item(),
                                "record": json.dumps({"messages": MESSAGES, "tools": TOOLS}), "chat": chat}))
    safetensors.torch.save_file(decoder_tensors(model, document), file.with_suffix(".safetensors"))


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
        "qwen3": transformers.Qwen3Config(head_dim=8, use_sliding_window=True, sliding_window=6, max_window_layers=1,
                                          tie_word_embeddings=True, **SIZES),
        "mistral": transformers.MistralConfig(sliding_window=5, **SIZES),
        "smollm3": transformers.SmolLM3Config(no_rope_layer_interval=2, pad_token_id=None, bos_token_id=0, eos_token_id=1, **SIZES),
        "gemma3": transformers.Gemma3TextConfig(head_dim=8, query_pre_attn_scalar=12, sliding_window=4, sliding_window_pattern=2,
                                                rope_parameters=GEMMA3_ROPE, pad_token_id=None, **SIZES),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        model, folder = AutoModelForCausalLM.from_config(config), root / name
        for vector in (value for value in model.parameters() if value.dim() == 1):
            vector.data += 0.3 * torch.randn_like(vector)
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB" if name == "llama3" else "1GB")
        tiny_tokenizer().save_pretrained(folder)
        (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
        write_reference(str(folder), folder / "reference.json")


def main() -> None:
    match sys.argv[1:]:
        case ["tiny", root]:
            make_tiny(Path(root))
        case ["model", name, file]:
            write_reference(name, Path(file))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
