#!/usr/bin/env python3
"""Runs the gpt2, resnet and embed examples on the real models, and compares them with Python.

An error is the largest absolute difference over the largest absolute value that Python gives. It
needs transformers, sentence-transformers and timm, and downloads about 1 GB once.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_digits, load_sample_images
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-4
PROMPTS = ["The meaning of life is", "Größe, 日本語 and 🙂 are", "こんにちは、", ""]

# What was compared, the finding, and whether that passes.
Row = tuple[str, str, bool]


@dataclass
class Examples:
    binaries: Path | None
    device: str
    scratch: Path

    def run(self, name: str, *arguments: object) -> str:
        features = [] if self.device == "cpu" else ["--features", "cuda"]
        cargo = ["cargo", "run", "--quiet", "--release", *features, "--example", name, "--"]
        program = [str(self.binaries.resolve() / name)] if self.binaries else cargo
        command = [*program, "--device", self.device, *map(str, arguments)]
        return subprocess.check_output(command, cwd=ROOT).decode()

    def array(self, name: str, option: str, *arguments: object) -> torch.Tensor:
        """What the example writes to the file that `option` names."""
        path = self.scratch / "out.npy"
        path.unlink(missing_ok=True)
        self.run(name, option, path, *arguments)
        return torch.from_numpy(np.load(path))


def close(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> Row:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    return what, f"{error:.1e}", ours.shape == theirs.shape and error <= TOLERANCE


def language_model(examples: Examples, title: str, name: str | Path) -> Iterator[Row]:
    model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    faults = [str(fault) for kind in report.values() for fault in kind]
    if isinstance(name, Path):
        yield f"{title}, keys that `transformers` minds", ", ".join(faults) or "none", not faults

    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join(PROMPTS) * 8
    ours = examples.array("gpt2", "--logits", "--model", name, "--prompt", text, "--tokens", 0)
    yield close(f"{title}, logits", ours, model(**tokenizer(text, return_tensors="pt")).logits[0])

    same = 0
    for prompt in PROMPTS:
        tokens = tokenizer(prompt or tokenizer.bos_token, return_tensors="pt")
        output = model.generate(**tokens, max_new_tokens=50, do_sample=False)[0]
        theirs = tokenizer.decode(output, skip_special_tokens=True).rstrip("\ufffd") + "\n"
        same += theirs == examples.run("gpt2", "--model", name, "--prompt", prompt, "--tokens", 50)
    yield f"{title}, 50 greedy tokens", f"{same} of {len(PROMPTS)} the same", same == len(PROMPTS)


def gpt2(examples: Examples) -> Iterator[Row]:
    small, tuned = "distilbert/distilgpt2", examples.scratch / "tuned"
    yield from language_model(examples, "GPT-2", "openai-community/gpt2")
    yield from language_model(examples, "DistilGPT2", small)
    training = ["--train", ROOT / "LICENSE-APACHE", "--steps", 10, "--window", 32]
    examples.run("gpt2", "--model", small, *training, "--out", tuned)
    yield from language_model(examples, "fine-tuned DistilGPT2", tuned)


def resnet(examples: Examples) -> Iterator[Row]:
    def compare(what: str, name: str, paths: list[Path]) -> Row:
        source = "local-dir" if Path(name).is_dir() else "hf-hub"
        model = timm.create_model(f"{source}:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        theirs = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]))
        ours = examples.array("resnet", "--logits", "--model", name, *paths)
        return close(what, ours, theirs)

    name, photos = "timm/resnet18.a1_in1k", load_sample_images().images
    for kind in ("PNG", "JPEG"):
        paths = [examples.scratch / f"{place}.{kind}" for place in range(len(photos))]
        for path, pixels in zip(paths, photos, strict=True):
            Image.fromarray(pixels).save(path)
        yield compare(f"ResNet-18, logits of {kind} photos", name, paths)

    folder, trained, digits = examples.scratch / "digits", examples.scratch / "head", load_digits()
    for place, (pixels, digit) in enumerate(zip(digits.images[:500], digits.target, strict=False)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * pixels).astype("uint8")).save(folder / f"{digit}/{place:03}.png")
    accuracy = examples.run("resnet", "--train", folder, "--out", trained).splitlines()[-1]
    yield "new head on 500 digits", accuracy, float(accuracy.split()[2].rstrip("%")) >= 85
    yield compare("new head, logits in `timm`", str(trained), sorted(folder.glob("*/00?.png")))


def embed(examples: Examples) -> Iterator[Row]:
    name, text = "sentence-transformers/all-MiniLM-L6-v2", (ROOT / "LICENSE-APACHE").read_text()
    # Several batches, and a text that has to be cut.
    sentences = [*PROMPTS, *text.splitlines()[:70], text]
    theirs = SentenceTransformer(name, device="cpu").encode(sentences, convert_to_tensor=True)
    yield close("MiniLM, embeddings", examples.array("embed", "--out", "--", *sentences), theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, help="a folder with the built examples")
    parser.add_argument("--device", default="cpu", help="the examples'; Python uses the CPU")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for check in (gpt2, resnet, embed):
            for what, finding, passes in check(Examples(args.binaries, args.device, Path(scratch))):
                print(f"| {what} | {finding} |{'' if passes else ' FAILED'}", flush=True)
                failed |= not passes
    sys.exit(failed)


if __name__ == "__main__":
    main()
