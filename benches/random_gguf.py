#!/usr/bin/env python3
"""Writes a Q4_K_M file of Llama-3.1-8B's shapes with random weights, to measure memory.

Usage: random_gguf.py SOURCE OUTPUT

SOURCE is a Q4_K_M file with Llama 3's tokenizer, such as SmolLM3's. Its tokenizer is copied, and its blocks are drawn at random.
"""

import sys

import gguf
import numpy

BLOCKS, WIDTH, INNER, KEYS, HEADS = 32, 4096, 14336, 1024, 32
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def main() -> None:
    source, writer = gguf.GGUFReader(sys.argv[1]), gguf.GGUFWriter(sys.argv[2], "llama")
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[1] if len(field.types) > 1 else None)
    sizes = {"block_count": BLOCKS, "embedding_length": WIDTH, "feed_forward_length": INNER, "context_length": 131072,
             "attention.head_count": HEADS, "attention.head_count_kv": HEADS * KEYS // WIDTH}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)

    random, tokens = numpy.random.default_rng(0), len(source.fields["tokenizer.ggml.tokens"].data)
    pools = {kind: next(tensor.data for tensor in source.tensors if tensor.tensor_type == kind and "ffn_" in tensor.name) for kind in (Q4_K, Q6_K)}
    matrices = {"token_embd": (tokens, WIDTH, Q4_K), "output": (tokens, WIDTH, Q6_K)}
    for index in range(BLOCKS):
        finer = Q6_K if index < BLOCKS // 8 or index >= 7 * BLOCKS // 8 or (index - BLOCKS // 8) % 3 == 2 else Q4_K
        shapes = {"attn_q": (WIDTH, WIDTH, Q4_K), "attn_k": (KEYS, WIDTH, Q4_K), "attn_v": (KEYS, WIDTH, finer), "attn_output": (WIDTH, WIDTH, Q4_K),
                  "ffn_gate": (INNER, WIDTH, Q4_K), "ffn_up": (INNER, WIDTH, Q4_K), "ffn_down": (WIDTH, INNER, finer)}
        matrices |= {f"blk.{index}.{name}": shape for name, shape in shapes.items()}
    for name, (rows, cols, kind) in matrices.items():
        blocks = numpy.asarray(pools[kind]).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(f"{name}.weight", blocks[random.integers(len(blocks), size=rows * cols // 256)].reshape(rows, -1), raw_dtype=kind)
    for name in ["output_norm", *(f"blk.{index}.{norm}" for index in range(BLOCKS) for norm in ("attn_norm", "ffn_norm"))]:
        writer.add_tensor(f"{name}.weight", numpy.full(WIDTH, 0.1, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main()
