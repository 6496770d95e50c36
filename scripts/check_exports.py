#!/usr/bin/env python3
"""Gives what `msamp export` writes to the tools that read it.

    check_exports.py model ID_OR_DIR TEXT_FILE   a model or an adapter, on text that it was not trained on
    check_exports.py families                    a small random model of each family, and each kind of tokenizer

It also has msamp read what llama.cpp's tools write. It needs torch, transformers, peft, compressed-tensors, sentencepiece
and gguf, and on the PATH msamp and llama.cpp. It fails if token ids differ, or a loss or a perplexity is off by more than 1%.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import generate_merges

TEXT = Path(__file__).parent.parent / "cli/src/data/lighthouse.txt"
AWKWARD = "In 1887, 12345 ships  paid $3.50 at the café.\n\n\tIt's 灯台, isn't it? 🦀 WE'LL see:\n  def f(x): return x**2\nEnd"
CONTEXT, CHUNKS = 256, 4
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SIZES: dict[str, Any] = {"vocab_size": 640, "hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 6, "num_attention_heads": 4,
                         "num_key_value_heads": 2, "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


def run(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        sys.exit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def loss(folder: Path, ids: list[int], start: list[int]) -> float:
    """As llama-perplexity scores: the second half of each chunk, which begins with any start token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = torch.tensor([start + ids[at + len(start):at + CONTEXT] for at in range(0, CHUNKS * CONTEXT, CONTEXT)])
    labels = rows.clone()
    labels[:, :CONTEXT // 2 + 1] = -100
    with torch.no_grad():
        return float(sum(model(row[None], labels=own[None]).loss for row, own in zip(rows, labels)) / CHUNKS)


def perplexity(model: Path, file: Path, *flags: object) -> float:
    printed = run("llama-perplexity", "-m", model, "-f", file, "-c", CONTEXT, "--chunks", CHUNKS, "--no-escape", *flags)
    return float((re.search(rf"\[{CHUNKS}\]([\d.]+)", printed) or sys.exit(f"llama-perplexity gave no result:\n{printed[-2000:]}"))[1])


def agrees(label: str, found: float, expected: float) -> bool:
    print(f"  {label}: {found:.4f} against {expected:.4f} in f32 ({found / expected - 1:+.2%})", flush=True)
    return abs(found / expected - 1) <= 0.01


def check(model: str, text: str, work: Path) -> bool:
    for kind in ("f32", "bf16", "fp8"):
        run("msamp", "export", model, "--format", kind, "--output", work / kind, "--overwrite")
    tokenizer = tokenizers.Tokenizer.from_file(str(work / "f32/tokenizer.json"))
    # llama.cpp drops a file's last line end.
    text, file, f16 = AWKWARD + text[:20_000].rstrip(), work / "text.txt", work / "f16.gguf"
    file.write_text(text)
    ids, start = tokenizer.encode(text).ids, tokenizer.encode("").ids
    exact = loss(work / "f32", ids, start)
    results = [agrees(f"transformers' loss, {kind}", loss(work / kind, ids, start), exact) for kind in ("bf16", "fp8")]
    if (Path(model) / "adapter_config.json").exists():
        results.append(agrees("PEFT's loss, not merged", loss(Path(model), ids, start), exact))
    for kind in ("f16", "q8_0"):
        run("msamp", "export", model, "--format", "gguf", "--gguf-type", kind, "--output", work / f"{kind}.gguf", "--overwrite")
        results.append(agrees(f"llama.cpp's perplexity, {kind}", perplexity(work / f"{kind}.gguf", file), math.exp(exact)))
    theirs = json.loads(re.findall(r"^\[[\d, ]+\]$", run("llama-tokenize", "-m", f16, "-f", file, "--ids", "--no-escape"), re.M)[0])
    run("msamp", "export", f16, "--format", "f32", "--output", work / "read", "--overwrite")
    is_same = theirs == ids == tokenizers.Tokenizer.from_file(str(work / "read/tokenizer.json")).encode(text).ids
    print(f"  llama.cpp's {len(theirs)} token ids {'equal' if is_same else 'DIFFER from'} the tokenizer's, and those that msamp reads")
    return all([*results, is_same, *(rounds_as_llama_cpp(f16, kind) for kind in ("q4_0", "q4_k_m")), reads_as_llama_cpp(f16, file, ids, start)])


def rounds_as_llama_cpp(f16: Path, kind: str) -> bool:
    paths = [f16.with_name(f"{maker}.gguf") for maker in ("ours", "theirs")]
    run("msamp", "export", f16, "--format", "gguf", "--gguf-type", kind, "--output", paths[0], "--overwrite")
    run("llama-quantize", f16, paths[1], kind)
    ours, theirs = ({tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors} for path in paths)
    has_types = all(tensor.tensor_type == theirs[name].tensor_type for name, tensor in ours.items())
    pairs = ([gguf.dequantize(own.data, own.tensor_type) for own in (tensor, theirs[name])] for name, tensor in ours.items())
    differing = sum(int((first != second).sum()) for first, second in pairs)
    print(f"  {kind}: " + (f"llama-quantize's types, and {differing} other values" if has_types else "OTHER types than llama-quantize's"))
    return has_types and differing <= 1e-3 * sum(tensor.n_elements for tensor in ours.values())


def reads_as_llama_cpp(f16: Path, file: Path, ids: list[int], start: list[int]) -> bool:
    """transformers scores what msamp has read from a split file, alone and under an adapter that was trained on it."""
    work, results = f16.parent, []

    def in_f32(model: Path) -> float:
        run("msamp", "export", model, "--format", "f32", "--output", work / "read", "--overwrite")
        return math.exp(loss(work / "read", ids, start))

    for kind in ("q3_k_m", "q5_k_m"):
        run("llama-quantize", f16, work / "whole.gguf", kind)
        run("llama-gguf-split", "--split-max-tensors", 40, work / "whole.gguf", work / f"part-{kind}")
        parts = sorted(work.glob(f"part-{kind}-*.gguf"))
        results.append(agrees(f"llama.cpp's perplexity, its own {kind} in {len(parts)} parts", perplexity(parts[0], file), in_f32(parts[0])))
        if kind == "q5_k_m":
            is_tied = json.loads((work / "read/config.json").read_text())["tie_word_embeddings"]
            targets = "q_proj,k_proj,down_proj" + ("" if is_tied else ",embed_tokens,lm_head")
            run("msamp", "finetune", "--model", parts[0], "--data", file, "--lora-rank", 4, "--lora-targets", targets, "--steps", 10, "--lr", 2e-2,
                "--output", work / "run", "--overwrite")
            run("msamp", "export", work / "run", "--format", "gguf-lora", "--output", work / "lora.gguf", "--overwrite")
            results.append(agrees("llama.cpp's perplexity, with --lora", perplexity(parts[0], file, "--lora", work / "lora.gguf"), in_f32(work / "run")))
        for part in parts:
            part.unlink()
    return all(results)


def byte_level(digits: str | None, whole_words: bool = False) -> tokenizers.Tokenizer:
    """`digits` is the repeat of digits in the usual pattern, or None for GPT-2's."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    split = [] if digits is None else [pre_tokenizers.Split(tokenizers.Regex(WORDS.replace("DIGITS", digits)), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False,
                                             initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT.read_text(), AWKWARD * 5], trainer)
    return tokenizer


def pieces(work: Path, adds_space: bool) -> tokenizers.Tokenizer:
    sentencepiece.SentencePieceTrainer.train(input=TEXT, model_prefix=work / "pieces", vocab_size=600, model_type="bpe", byte_fallback=True,
                                             normalization_rule_name="identity", minloglevel=2)
    trained = sentencepiece.SentencePieceProcessor(model_file=str(work / "pieces.model"))
    vocabulary = {trained.id_to_piece(index): index for index in range(600)}
    merges = generate_merges(vocabulary, [(piece, trained.get_score(index)) for piece, index in vocabulary.items()])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    prepend = [tokenizers.normalizers.Prepend("▁")] if adds_space else []
    tokenizer.normalizer = tokenizers.normalizers.Sequence([*prepend, tokenizers.normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def check_families(work: Path) -> bool:
    llama3 = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    linear = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}
    gemma = {"full_attention": linear, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    families = [
        (transformers.LlamaConfig(head_dim=32, rope_parameters=llama3, attention_bias=True, mlp_bias=True, **SIZES), byte_level("{1,3}", True)),
        (transformers.MistralConfig(sliding_window=None, rope_parameters=linear, **SIZES), pieces(work, adds_space=True)),
        (transformers.Qwen2Config(**SIZES), byte_level(None)),
        (transformers.Qwen3Config(head_dim=32, tie_word_embeddings=True, **SIZES), byte_level("")),
        (transformers.SmolLM3Config(**SIZES), byte_level("{1,3}")),
        (transformers.Gemma3TextConfig(head_dim=32, query_pre_attn_scalar=12, sliding_window=16, rope_parameters=gemma, **SIZES), pieces(work, adds_space=False)),
    ]
    results = []
    for config, tokenizer in families:
        print(config.model_type, flush=True)
        torch.manual_seed(0)
        model, folder = transformers.AutoModelForCausalLM.from_config(config), work / config.model_type
        # An untrained model scores about the same with its weights in any order.
        ids, optimizer = torch.tensor(tokenizer.encode(AWKWARD + TEXT.read_text()).ids), torch.optim.AdamW(model.parameters(), lr=1e-3)
        for _ in range(400):
            row = ids[int(torch.randint(CHUNKS * CONTEXT, ())):][:CONTEXT][None]
            if (own := model(row, labels=row).loss) < 2:
                break
            own.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
        results.append(check(str(folder), TEXT.read_text(), work))
    return all(results)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work:
        match sys.argv[1:]:
            case ["model", model, text]:
                passed = check(model, Path(text).read_text(), Path(work))
            case ["families"]:
                passed = check_families(Path(work))
            case _:
                sys.exit(__doc__)
    sys.exit(0 if passed else "an export is off")


if __name__ == "__main__":
    main()
