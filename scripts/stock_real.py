"""Trains real pretrained models of candle-transformers, and has transformers, timm and PEFT judge.

Usage: python scripts/stock_real.py [--only train|adapters|probe|manual] [--model NAME] [--programs FOLDER]

It needs cargo, torch, transformers, timm, diffusers, peft and safetensors, and downloads 950 MB. It
stops at the first check that fails. Sentences are real; sounds and images are seeded patterns.
"""

import argparse
import copy
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from stock_reference import (
    IGNORED,
    Json,
    Tensors,
    gradients_as_saved,
    keep_fixed_tables,
)

ROOT = Path(__file__).resolve().parent.parent
CLASSES = 10
LOSS_TOLERANCE = 1e-5
LOGITS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3

HUB = {
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "resnet": "timm/resnet18.a1_in1k",
    "dinov2": "facebook/dinov2-small",
}
KINDS = {
    "bert": transformers.BertForMaskedLM,
    "t5": transformers.T5ForConditionalGeneration,
    "whisper": transformers.WhisperForConditionalGeneration,
    "dinov2": transformers.Dinov2ForImageClassification,
}
ENGLISH = [
    "The old bridge was closed for repairs, so the farmers drove their goods the long way round the lake.",
    "She reads every evening.",
]
GERMAN = [
    "Die alte Brücke war wegen Reparaturen gesperrt, also fuhren die Bauern ihre Waren um den See herum.",
    "Sie liest jeden Abend.",
]


def build() -> Path:
    """Returns the folder of the programs of tests/transformers, optimised."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "msamp"
    cache = Path(os.environ.get("MSAMP_CACHE", default))
    target = Path(os.environ.setdefault("CARGO_TARGET_DIR", str(cache / "target")))
    os.environ["CARGO_PROFILE_DEV_DEBUG"] = "false"
    project = cache / "transformers"
    subprocess.run([ROOT / "tests/transformers/project.sh", project, ROOT], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cargo", "build", "--profile", "real", "--bins"], cwd=project, check=True)
    return target / "real"


def decoder_side(tokens: Any, start: int) -> Tensors:
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    shifted = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], dim=1)
    return {"decoder_input_ids": shifted, "labels": ids.masked_fill(mask == 0, IGNORED)}


def batch_for(module: str, folder: Path, images: int = 2) -> Tensors:
    torch.manual_seed(0)
    if module in ("resnet", "dinov2"):
        coarse = torch.nn.functional.interpolate(torch.randn(images, 3, 9, 9), size=224, mode="bicubic")
        return {"pixel_values": coarse + 0.2 * torch.randn_like(coarse), "labels": torch.arange(images)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    padded = {"padding": True, "return_tensors": "pt"}
    if module == "bert":
        text = dict(tokenizer(ENGLISH, **padded))
        ids = text["input_ids"]
        hidden = (torch.arange(ids.shape[1]) % 4 == 2) & (text["attention_mask"] == 1)
        masked = ids.masked_fill(hidden, tokenizer.mask_token_id)
        return text | {"input_ids": masked, "labels": ids.masked_fill(~hidden, IGNORED)}
    start = transformers.AutoConfig.from_pretrained(folder).decoder_start_token_id
    if module == "t5":
        prompts = tokenizer([f"translate English to German: {line}" for line in ENGLISH], **padded)
        return dict(prompts) | decoder_side(tokenizer(GERMAN, **padded), start)
    seconds = torch.arange(48_000) / 16_000
    sounds = [(torch.sin(pitch * seconds**2) + 0.1 * torch.randn(48_000)).numpy() for pitch in (900, 2000)]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    mel = extractor(sounds, sampling_rate=16_000, return_tensors="pt")["input_features"]
    # Whisper's tokenizer puts the start token first itself.
    text = {name: own[:, 1:] for name, own in tokenizer(ENGLISH, **padded).items()}
    return {"input_features": mel} | decoder_side(text, start)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).double().norm() / expected.double().norm()).item()


@dataclass
class Job:
    module: str
    folder: Path
    work: Path
    programs: Path
    batch: Tensors

    def run(self, task: str) -> Json:
        save_file({name: own.contiguous() for name, own in self.batch.items()}, self.work / "batch.safetensors")
        command = [self.programs / "real", task, self.module, self.folder, self.work]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        if "losses" in figures:
            assert figures["losses"][1] < figures["losses"][0], figures
        return figures

    def load(self, weights: Path, may_lack: tuple[str, ...] = ()) -> Any:
        """PyTorch's model. No key may be missing, left over or of another shape."""
        if self.module == "resnet":
            tensors = load_file(weights)
            model = timm.create_model("resnet18", num_classes=len(tensors["fc.bias"]))
            model.load_state_dict(tensors, strict=True)
            return model.eval()
        folder = Path(tempfile.mkdtemp(dir=self.work))
        shutil.copyfile(self.folder / "config.json", folder / "config.json")
        (folder / "model.safetensors").symlink_to(weights)
        head = {"num_labels": CLASSES} if self.module == "dinov2" else {}
        model, loading = KINDS[self.module].from_pretrained(folder, output_loading_info=True, **head)
        loading["missing_keys"] = set(loading["missing_keys"]) - set(may_lack)
        # BERT's file also has the head of its other pretraining task.
        other_head = ("bert.pooler.", "cls.seq_relationship.")
        loading["unexpected_keys"] = [name for name in loading["unexpected_keys"] if not name.startswith(other_head)]
        assert not any(loading.values()), loading
        keep_fixed_tables(model)
        return model.eval()

    def logits(self, model: Any) -> torch.Tensor:
        if self.module == "resnet":
            return model(self.batch["pixel_values"])
        return model(**{name: own for name, own in self.batch.items() if name != "labels"}).logits

    def loss(self, logits: torch.Tensor) -> torch.Tensor:
        labels = self.batch["labels"].flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels, ignore_index=IGNORED)

    def our_logits(self) -> torch.Tensor:
        return load_file(self.work / "logits.safetensors")["logits"].clone()

    @torch.no_grad()
    def compare_logits(self, model: Any) -> float:
        error = distance(self.our_logits(), self.logits(model))
        assert error < LOGITS_TOLERANCE, f"{self.module}: the logits are off by {error}"
        return error

    @torch.no_grad()
    def assert_other_logits(self, model: Any) -> None:
        """The control: what was trained or loaded must show."""
        assert distance(self.our_logits(), self.logits(model)) > 10 * LOGITS_TOLERANCE


def worst_gradient(ours: Tensors, theirs: Tensors) -> float:
    def by_usual_name(tensors: Tensors) -> Tensors:
        def usual(name: str) -> str:
            return name.removeprefix("dinov2.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

        return {usual(name): own for name, own in tensors.items()}

    ours, theirs = by_usual_name(ours), by_usual_name(theirs)
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    # A gradient that is zero but for rounding, as a key's bias has, is judged against the whole.
    floor = 1e-3 * torch.stack([own.norm() for own in theirs.values()]).norm()
    errors = {name: ((ours[name] - own).norm() / own.norm().clamp(min=floor)).item() for name, own in theirs.items()}
    wrong = {name: error for name, error in errors.items() if not error < GRADIENT_TOLERANCE}
    assert not wrong, wrong
    return max(errors.values())


def train(job: Job) -> None:
    figures = job.run("train")
    new = load_file(job.work / "new.safetensors")
    model = job.load(job.folder / "model.safetensors", may_lack=tuple(new))
    model.load_state_dict(new, strict=False)
    job.assert_other_logits(model)
    loss = job.loss(job.logits(model))
    loss_error = abs(figures["loss"] / loss.item() - 1)
    assert loss_error < LOSS_TOLERANCE, (figures, loss)
    loss.backward()
    gradient_error = worst_gradient(load_file(job.work / "gradients.safetensors"), gradients_as_saved(model))

    exported = job.load(job.work / "whole.safetensors")
    export_error = job.compare_logits(exported)
    if job.module == "whisper":
        job.compare_logits(job.load(job.work / "variables.safetensors"))
    with torch.no_grad():
        theirs, ours = job.loss(job.logits(exported)), job.loss(job.our_logits())
    before, after = figures["losses"]
    print(
        f"{HUB[job.module]}: loss {loss:.4f}, off by {loss_error:.0e}; worst gradient off by {gradient_error:.0e}; "
        f"{figures['share']:.0%} in FP8; at O2 from {before:.3f} to {after:.3f}; "
        f"the export's loss {theirs:.4f} (ours {ours:.4f}), its logits off by {export_error:.0e}"
    )


def adapters(job: Job) -> None:
    if job.module == "t5":
        config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["k", "o", "wi"])
    else:
        config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["fc1"], modules_to_save=["classifier"])
        # PEFT's names follow the classifier's, which has the backbone under a prefix.
        head = ("classifier.weight", "classifier.bias")
        job.load(job.folder / "model.safetensors", may_lack=head).save_pretrained(job.work / "base")
        job.folder = job.work / "base"
    base = job.load(job.folder / "model.safetensors")

    before, after = job.run("train-adapters")["losses"]
    job.assert_other_logits(base)
    saved = job.compare_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), job.work / "ours").eval())
    merged = job.compare_logits(job.load(job.work / "merged.safetensors"))

    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    with torch.no_grad():
        for own in theirs.parameters():
            if own.requires_grad:
                own.add_(0.02 * torch.randn_like(own))
    theirs.save_pretrained(job.work / "theirs")
    job.run("load-adapters")
    job.assert_other_logits(base)
    loaded = job.compare_logits(theirs)
    print(
        f"LoRA on {HUB[job.module]}: loss from {before:.3f} to {after:.3f}; logits off by {saved:.0e} in PEFT, "
        f"{merged:.0e} merged, {loaded:.0e} for PEFT's adapter"
    )


def assert_only_the_head_is_new(job: Job, export: Path) -> None:
    job.load(export)
    exported = load_file(export)
    for name, own in load_file(job.folder / "model.safetensors").items():
        assert name.startswith("fc.") or torch.equal(exported[name], own), f"{name} has changed"


def probe(job: Job) -> None:
    job.batch = batch_for(job.module, job.folder, images=4)
    figures = job.run("probe")
    assert_only_the_head_is_new(job, job.work / "whole.safetensors")
    before, after = figures["losses"]
    print(
        f"Probe on {HUB[job.module]}, new {figures['new']}: loss from {before:.3f} to {after:.3f}; a step takes "
        f"{figures['step']:.3f} s, {figures['step'] / figures['forward']:.2f} times a forward"
    )


def manual(job: Job) -> None:
    """Runs the program of docs/stock-models.md."""
    for name in ("config.json", "model.safetensors"):
        (job.work / name).symlink_to(job.folder / name)
    save_file(job.batch, job.work / "batch.safetensors")
    subprocess.run([job.programs / "manual"], cwd=job.work, check=True, stdout=subprocess.DEVNULL)
    with torch.no_grad():
        models = [job.load(job.work / name) for name in ("model.safetensors", "trained.safetensors")]
        before, after = [job.loss(job.logits(model)) for model in models]
    assert after < before
    print(f"The manual's program: transformers' loss goes from {before:.3f} to {after:.3f}")


def main() -> None:
    parts = {
        "train": (train, list(HUB)),
        "adapters": (adapters, ["t5", "dinov2"]),
        "probe": (probe, ["resnet", "dinov2"]),
        "manual": (manual, ["t5"]),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--model", choices=HUB, help="run one model")
    parser.add_argument("--programs", type=Path, help="the folder of an earlier build, to build nothing")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    programs = arguments.programs.resolve() if arguments.programs else build()
    for name, (part, modules) in parts.items():
        for module in modules:
            if arguments.only not in (None, name) or arguments.model not in (None, module):
                continue
            folder = Path(snapshot_download(HUB[module], allow_patterns=["*.json", "model.safetensors"]))
            with tempfile.TemporaryDirectory() as work:
                part(Job(module, folder, Path(work), programs, batch_for(module, folder)))


if __name__ == "__main__":
    main()
