"""Writes tests/data/stock-models.json: PyTorch's loss and gradients for tiny seeded models.

Usage: python scripts/stock_reference.py    (needs torch, transformers, timm, diffusers and safetensors)

No weight is stored. Each is a hash of its name and index, which tests/transformers/tiny repeats. A
gradient is stored as its norm and its products with a few such tensors. Names are those of the
model's files on the hub, whatever transformers calls them in memory.
"""

import functools
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from diffusers.pipelines.deprecated.wuerstchen.modeling_paella_vq_model import (
    MixingResidualBlock,
)
from safetensors.torch import load_file, save_file
from transformers.models.vit.modeling_vit import ViTEmbeddings

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

OUTPUT = Path(__file__).parent.parent / "tests/data/stock-models.json"
PROJECTIONS = 3
VOCABULARY = 24
IGNORED = -100


def noise(name: str, shape: list[int]) -> torch.Tensor:
    """Uniform in [-1, 1): SplitMix64, seeded with the name's FNV-1a hash."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    steps = np.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    z = np.uint64(seed) + steps * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((z >> np.uint64(40)).astype(np.float32) / 2**23 - 1).reshape(shape)


def integers(name: str, shape: list[int], low: int, high: int) -> torch.Tensor:
    return ((noise(name, shape) + 1) / 2 * (high - low)).long() + low


def centre_and_spread(name: str, shape: list[int]) -> tuple[float, float]:
    """Sizes that keep the activations near 1, where every nonlinearity shows."""
    if len(shape) >= 2:
        return 0.0, round(math.sqrt(3 / math.prod(shape[1:])), 4)
    if name == "head.conv3.bias":
        # Keeps a depth above the ReLU that follows.
        return 1.0, 0.25
    is_gain = name.endswith(("weight", "running_var", "lambda1", "logit_scale"))
    return float(is_gain), 0.25


@dataclass
class Case:
    # The module of candle-transformers, then any variant after a slash. `part` is less than a model.
    name: str
    # A class of transformers, a model of timm, or one of `PARTS`.
    model: str
    config: Json
    # Token ids and masks, by the model's keyword.
    ids: Tensors = field(default_factory=dict)
    # The shapes of the inputs that are noise.
    signals: dict[str, list[int]] = field(default_factory=dict)
    output: str = "logits"
    # Positions where this mask is 0 have no label.
    labelled: torch.Tensor | None = None
    # More keywords for the model's forward.
    options: Json = field(default_factory=dict)
    # As after `model.train()`. The running statistics that one forward leaves are stored too.
    training: bool = False


def tokens(name: str, length: int, batch: int = 2) -> torch.Tensor:
    return integers(name, [batch, length], 3, VOCABULARY)


TEXT: Json = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 16, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER: Json = TEXT | {
    "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 100.0, "hidden_act": "silu",
    "tie_word_embeddings": False, "attention_bias": False,
}
# A window that is switched off.
QWEN: Json = {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 2}
QWEN_EXPERTS: Json = QWEN | {
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "decoder_sparse_step": 1,
}
GEMMA: Json = TEXT | {
    "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5, "rope_theta": 100.0,
    "attention_bias": False,
}
LATER_GEMMA: Json = GEMMA | {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 16}
TIED: Json = {"tie_word_embeddings": True}
# The distances of 20 tokens reach the exact, the logarithmic and the last bucket.
T5: Json = {
    "vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4,
    "relative_attention_num_buckets": 8, "relative_attention_max_distance": 15, "dropout_rate": 0.0,
    "layer_norm_epsilon": 1e-6, "initializer_factor": 1.0, "is_encoder_decoder": True,
    "pad_token_id": 0, "eos_token_id": 1,
}
VISION: Json = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 12,
    "patch_size": 4, "num_channels": 3,
}


def decoder(name: str, model: str, config: Json, length: int = 9) -> Case:
    return Case(name, model + "ForCausalLM", config, {"input_ids": tokens("ids", length)})


def padding(length: int, left: int = 0, right: int = 0) -> torch.Tensor:
    """The first row is padded on the left, and the second on the right."""
    return torch.tensor([[0] * left + [1] * (length - left), [1] * (length - right) + [0] * right])


def decoders() -> list[Case]:
    mixtral = {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "use_flash_attn": False}
    shared = {"shared_expert_intermediate_size": 24, "norm_topk_prob": False}
    partial = {"partial_rotary_factor": 0.5, "layer_norm_eps": 1e-5}
    deepseek = {
        "num_key_value_heads": 4, "n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 3,
        "moe_intermediate_size": 16, "topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2,
        "routed_scaling_factor": 2.0, "first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 16,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    }
    return [
        decoder("deepseek2", "DeepseekV2", DECODER | deepseek),
        decoder("gemma", "Gemma", GEMMA | {"hidden_act": "gelu_pytorch_tanh"}),
        decoder("gemma2", "Gemma2", LATER_GEMMA | {
            "sliding_window": 16, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 3.0}),
        decoder("gemma3", "Gemma3", LATER_GEMMA | {
            "sliding_window": 4, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0}),
        decoder("glm4_new", "Glm4", DECODER | {"head_dim": 8, "partial_rotary_factor": 0.5}),
        decoder("helium", "Helium", DECODER | {"head_dim": 8, "mlp_bias": False}),
        decoder("llama", "Llama", DECODER),
        decoder("llama/tied", "Llama", DECODER | TIED),
        decoder("mistral", "Mistral", DECODER | {"sliding_window": 4}),
        decoder("mixtral", "Mixtral", DECODER | mixtral),
        decoder("mixtral/idle_experts", "Mixtral", DECODER | mixtral | {"num_local_experts": 8}, length=2),
        decoder("olmo", "Olmo", DECODER),
        decoder("olmo2", "Olmo2", DECODER),
        decoder("phi", "Phi", DECODER | partial | {"hidden_act": "gelu_new", "qk_layernorm": False}),
        decoder("phi3", "Phi3", DECODER),
        decoder("qwen2", "Qwen2", DECODER | QWEN | TIED),
        decoder("qwen2_moe", "Qwen2Moe", DECODER | QWEN_EXPERTS | shared),
        decoder("qwen3", "Qwen3", DECODER | QWEN | {"head_dim": 16}),
        decoder("qwen3_moe", "Qwen3Moe", DECODER | QWEN_EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
        decoder("smollm3", "SmolLM3", DECODER | TIED | {"no_rope_layers": [1, 0]}),
        decoder("stable_lm", "StableLm", DECODER | partial | {"use_cache": True}),
        decoder("starcoder2", "Starcoder2", DECODER | TIED | {
            "hidden_act": "gelu_pytorch_tanh", "norm_epsilon": 1e-5, "use_bias": True, "sliding_window": 4}),
    ]


def windows() -> list[Case]:
    """Three layers tell the families' rules apart. A list overrides each."""
    on = {"use_sliding_window": True, "sliding_window": 3, "num_hidden_layers": 3}
    listed = {"layer_types": ["full_attention", "sliding_attention"], "num_hidden_layers": 2}
    gemma = LATER_GEMMA | {
        "sliding_window": 3, "query_pre_attn_scalar": 10, "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
    }
    qwen3 = DECODER | {"head_dim": 8}
    experts = QWEN_EXPERTS | {"norm_topk_prob": False} | on
    return [
        decoder("gemma2/window", "Gemma2", gemma),
        decoder("gemma3/listed", "Gemma3", gemma | listed | {
            "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        decoder("phi3/window", "Phi3", DECODER | {"sliding_window": 3}),
        decoder("qwen2/window", "Qwen2", DECODER | on | {"max_window_layers": 1}),
        decoder("qwen2/listed", "Qwen2", DECODER | on | listed | {"max_window_layers": 0}),
        decoder("qwen2_moe/window", "Qwen2Moe", DECODER | experts | {"shared_expert_intermediate_size": 24}),
        decoder("qwen3/window", "Qwen3", qwen3 | on | {"max_window_layers": 1}),
        decoder("qwen3_moe/window", "Qwen3Moe", qwen3 | experts | {"num_hidden_layers": 2}),
        decoder("smollm3/window", "SmolLM3", DECODER | on | {"no_rope_layers": [1, 0, 1]}),
    ]


def scaled_positions() -> list[Case]:
    factors = {"type": "longrope", "short_factor": [1.1, 1.3, 1.6, 2.0], "long_factor": [1.5, 2.5, 4.0, 7.0]}
    phi3 = DECODER | {"original_max_position_embeddings": 6, "rope_scaling": factors}
    # Of the four pairs, one keeps its frequency, two are on the ramp, and one is slowed in full.
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    return [
        decoder("phi3/short_rope", "Phi3", phi3, length=6),
        decoder("phi3/long_rope", "Phi3", phi3, length=7),
        decoder("qwen2/yarn", "Qwen2", DECODER | QWEN | {"max_position_embeddings": 512, "rope_scaling": yarn}),
    ]


def images() -> list[Case]:
    segformer = {
        "num_channels": 3, "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 16],
        "patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2],
        "hidden_act": "gelu", "layer_norm_eps": 1e-6, "decoder_hidden_size": 16, "num_labels": 5,
    }
    backbone = VISION | {
        "model_type": "dinov2", "num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False,
        "mlp_ratio": 1, "layer_norm_eps": 1e-6, "qkv_bias": True,
    }
    depth = {
        "backbone_config": backbone, "patch_size": 4, "reassemble_hidden_size": 32,
        "neck_hidden_sizes": [4, 4, 4, 4], "fusion_hidden_size": 4,
    }
    tower = {"intermediate_size": 48, "num_hidden_layers": 1}
    siglip = {"text_config": TEXT | tower, "vision_config": VISION | tower}
    resized = {"interpolate_pos_encoding": True}
    oblong = {"pixel_values": [2, 3, 8, 20]}
    return [
        Case("depth_anything_v2", "DepthAnythingForDepthEstimation", depth,
             signals={"pixel_values": [2, 3, 12, 12]}, output="predicted_depth"),
        Case("resnet/training", "resnet18", {"num_classes": 5}, signals={"pixel_values": [3, 3, 33, 20]},
             training=True),
        # From 3 x 4 to 5 x 7.
        Case("segformer", "SegformerForSemanticSegmentation", segformer, signals={"pixel_values": [2, 3, 10, 14]}),
        Case("siglip", "SiglipModel", siglip, {"input_ids": tokens("ids", 7, batch=3)},
             {"pixel_values": [3, 3, 8, 20]}, output="logits_per_text", options=resized),
        Case("part/vit_positions", "vit_positions", VISION | {
            "intermediate_size": 48, "hidden_act": "gelu", "layer_norm_eps": 1e-6, "qkv_bias": True}, signals=oblong),
        Case("part/wuerstchen_block", "wuerstchen_block", {}, signals={"pixel_values": [2, 4, 3, 5]}),
        Case("part/wuerstchen_resizing", "wuerstchen_resizing", {}, signals={"pixel_values": [2, 3, 11, 4]}),
    ]


def vit_positions(config: Json) -> torch.nn.Module:
    embeddings = ViTEmbeddings(transformers.ViTConfig(**config))
    embeddings.forward = functools.partial(embeddings.forward, interpolate_pos_encoding=True)
    return embeddings


class WuerstchenResizing(torch.nn.Module):
    """The call in diffusers' `WuerstchenDiffNeXt`, which has no tiny form. One side shrinks, and one grows."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(3, 11, 4))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.interpolate(
            images + self.offset, size=(4, 9), mode="bicubic", antialias=True, align_corners=True)


PARTS: dict[str, Callable[[Json], torch.nn.Module]] = {
    "vit_positions": vit_positions,
    "wuerstchen_block": lambda _: MixingResidualBlock(4, 16),
    "wuerstchen_resizing": lambda _: WuerstchenResizing(),
}


def others() -> list[Case]:
    both_sides = padding(9, left=2, right=3)
    padded = {"input_ids": tokens("ids", 9), "attention_mask": both_sides}
    translation = {
        "input_ids": tokens("ids", 20), "attention_mask": padding(20, right=6),
        "decoder_input_ids": tokens("answer", 20),
    }
    bert = TEXT | {
        "hidden_act": "gelu", "hidden_dropout_prob": 0.0, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-12,
    }
    whisper = {
        "vocab_size": VOCABULARY, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 10,
        "max_target_positions": 12, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128,
        "decoder_ffn_dim": 128, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
    }
    classifier = VISION | {"qkv_bias": True, "num_labels": 5, "layer_norm_eps": 1e-6}
    clip = {
        "text_config": TEXT, "vision_config": VISION | {"intermediate_size": 48}, "projection_dim": 16,
    }
    typed = padded | {"token_type_ids": integers("types", [2, 9], 0, 2)}
    roberta = bert | {"attention_probs_dropout_prob": 0.0, "position_embedding_type": "absolute"}
    return [
        Case("bert", "BertModel", bert, typed, output="last_hidden_state", labelled=both_sides),
        Case("bert/masked", "BertForMaskedLM", bert, typed, labelled=both_sides),
        Case("bert/untied", "BertForMaskedLM", bert | {"tie_word_embeddings": False}, typed, labelled=both_sides),
        Case("xlm_roberta", "XLMRobertaForMaskedLM", roberta, typed, labelled=both_sides),
        Case("clip", "CLIPModel", clip, {"input_ids": tokens("ids", 7, batch=3)},
             {"pixel_values": [3, 3, 12, 12]}, output="logits_per_text"),
        # Neither square nor of the size that the positions have.
        Case("dinov2", "Dinov2ForImageClassification", classifier | {"mlp_ratio": 4},
             signals={"pixel_values": [2, 3, 8, 20]}),
        Case("qwen2/padded", "Qwen2ForCausalLM", DECODER | QWEN | TIED, padded,
             output="hidden_states", labelled=both_sides),
        Case("resnet", "resnet18", {"num_classes": 5}, signals={"pixel_values": [2, 3, 33, 20]}),
        Case("t5", "T5ForConditionalGeneration", T5 | {"feed_forward_proj": "relu"}, translation),
        Case("t5/gated", "T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}, translation),
        Case("vit", "ViTForImageClassification", classifier | {"intermediate_size": 48, "hidden_act": "gelu"},
             signals={"pixel_values": [2, 3, 12, 12]}),
        Case("whisper", "WhisperForConditionalGeneration", whisper,
             {"decoder_input_ids": tokens("answer", 7)}, {"input_features": [2, 8, 20]}),
    ]


def seeded(tensors: Tensors) -> Tensors:
    def fill(name: str, shape: list[int]) -> torch.Tensor:
        centre, spread = centre_and_spread(name, shape)
        return noise(name, shape) * spread + centre

    return {name: fill(name, list(own.shape)) for name, own in tensors.items() if own.is_floating_point()}


def as_saved(model: Any) -> Tensors:
    if not isinstance(model, transformers.PreTrainedModel):
        return {name: own.clone() for name, own in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: own.clone() for name, own in load_file(f"{folder}/model.safetensors").items()}


def gradients_as_saved(model: Any) -> Tensors:
    """The gradients under the files' names. It overwrites the weights to have them renamed."""
    with torch.no_grad():
        for own in model.buffers():
            if own.is_floating_point():
                own.fill_(math.nan)
        for own in model.parameters():
            own.copy_(torch.full_like(own, math.nan) if own.grad is None else own.grad)
    saved = as_saved(model).items()
    return {name: own for name, own in saved if own.is_floating_point() and not own.isnan().all()}


def build(case: Case) -> tuple[Any, Tensors]:
    if not hasattr(transformers, case.model):
        model = PARTS[case.model](case.config) if case.model in PARTS else timm.create_model(case.model, **case.config)
        weights = seeded(model.state_dict())
        model.load_state_dict(weights, strict=False)
        return model.train(case.training), weights
    kind = getattr(transformers, case.model)
    # transformers writes into the dictionaries that it is given.
    blank = kind(kind.config_class(**json.loads(json.dumps(case.config))))
    weights = seeded(as_saved(blank))
    with tempfile.TemporaryDirectory() as folder:
        blank.config.save_pretrained(folder)
        save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
        model, loading = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    loading["missing_keys"] = [name for name in loading["missing_keys"] if "num_batches" not in name]
    assert not any(loading.values()), loading
    keep_fixed_tables(model)
    return model.eval(), weights


def keep_fixed_tables(model: Any) -> None:
    """Whisper's constructor freezes the encoder's positions, and loading may forget that."""
    if isinstance(model, transformers.WhisperForConditionalGeneration):
        model.model.encoder.embed_positions.requires_grad_(False)


def output_of(case: Case, model: Any) -> torch.Tensor:
    inputs = case.ids | {name: noise(name, shape) for name, shape in case.signals.items()}
    if not isinstance(model, transformers.PreTrainedModel):
        return model(inputs["pixel_values"])
    if case.output == "hidden_states":
        return model.base_model(**inputs).last_hidden_state
    output = model(**inputs, **case.options)[case.output]
    # A segmentation's classes go last.
    return output.movedim(1, -1) if output.dim() == 4 else output


def summary(name: str, gradient: torch.Tensor) -> list[float]:
    gradient = gradient.double()
    directions = [noise(f"{name}/{index}", list(gradient.shape)) for index in range(PROJECTIONS)]
    figures = [gradient.norm()] + [(gradient * direction).sum() for direction in directions]
    return [float(f"{figure:.7g}") for figure in figures]


def reference(case: Case) -> Json:
    model, weights = build(case)
    output = output_of(case, model).flatten(0, -2)
    assert output.count_nonzero() > output.numel() / 2, f"{case.name}: a last ReLU hides the model"
    labels = integers("labels", [len(output)], 0, output.shape[-1])
    if case.labelled is not None:
        labels[case.labelled.flatten() == 0] = IGNORED
    loss = torch.nn.functional.cross_entropy(output, labels, ignore_index=IGNORED)
    loss.backward()
    updated = as_saved(model).items() if case.training else ()
    statistics = {name: summary(name, own) for name, own in updated if "running_" in name}
    gradients = gradients_as_saved(model)
    variables = {
        name: [list(own.shape), *centre_and_spread(name, list(own.shape)),
               summary(name, gradients[name]) if name in gradients else None]
        for name, own in weights.items()
    }
    return {
        "config": case.config,
        "ids": {name: own.tolist() for name, own in case.ids.items()},
        "signals": case.signals,
        "labels": [None if label == IGNORED else label for label in labels.tolist()],
        "loss": loss.item(),
        "variables": variables,
    } | ({"statistics": statistics} if statistics else {})


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = []
    cases = decoders() + windows() + scaled_positions() + images() + others()
    for case in sorted(cases, key=lambda case: case.name):
        result = reference(case)
        print(f"{case.name:22} loss {result['loss']:.6f}, {len(result['variables'])} variables")
        lines.append(f'"{case.name}":{json.dumps(result, separators=(",", ":"))}')
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
