#!/usr/bin/env python3
"""Writes tests/pretrained/tiny: random models as Python saves them, and what they compute there.

It needs transformers, sentence-transformers and timm.
"""

import json
import shutil
import string
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from timm.models._hub import save_for_hf
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    BertConfig,
    BertModel,
    BertTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Tokenizer,
)

FOLDER = Path(__file__).resolve().parent.parent / "tests/pretrained/tiny"


def scramble(model: torch.nn.Module, deviation: float) -> None:
    """Leaves no bias at zero and no gain at one, where a mistake would not show."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += deviation * torch.randn_like(tensor)


def gpt2(folder: Path) -> dict[str, torch.Tensor]:
    words = [*sorted(ByteLevel.alphabet()), "th", "the", "<|endoftext|>"]
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = GPT2Tokenizer(vocabulary, [("t", "h"), ("th", "e")])
    end = len(words) - 1
    sizes = {"n_positions": 48, "n_embd": 16, "n_head": 2, "n_layer": 2, "vocab_size": len(words)}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=end, eos_token_id=end, **sizes, **no_dropout))
    scramble(model, 0.4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    tokens = tokenizer("the größe of 日本", return_tensors="pt").input_ids
    logits = model(tokens).logits.detach()
    greedy = model.generate(tokens, max_new_tokens=16, do_sample=False, pad_token_id=end)
    text = tokenizer.decode(greedy[0]).rstrip("\ufffd").encode()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.0)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    text_bytes = torch.tensor(list(text), dtype=torch.uint8)
    return {"logits": logits, "greedy": text_bytes, "losses": torch.tensor(losses)}


def bert(folder: Path) -> dict[str, torch.Tensor]:
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 32}
    counts = {"vocab_size": len(words), "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertModel(BertConfig(**sizes, **counts))
    scramble(model, 0.3)
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        BertTokenizer({word: token for token, word in enumerate(words)}).save_pretrained(plain)
        stages = [Transformer(plain, max_seq_length=20), Pooling(16), Normalize()]
        encoder = SentenceTransformer(modules=stages, device="cpu")
        encoder.save(str(folder), create_model_card=False)
    shutil.rmtree(folder / "2_Normalize")
    sentences = ["A Café", "this one is longer than the twenty tokens that fit", "", "cat 日本"]
    return {"vectors": encoder.encode(sentences, convert_to_tensor=True)}


def resnet(folder: Path) -> dict[str, torch.Tensor]:
    variant = {"channels": [8, 8, 8, 12]}
    model = timm.create_model("resnet18.a1_in1k", num_classes=3, **variant)
    scramble(model, 0.05)
    model.pretrained_cfg["input_size"] = (3, 40, 40)
    # Half the size, and the loader has to convert it.
    save_for_hf(model.half(), folder, model_args=variant, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    # One is scaled down and the other up.
    images = []
    for name, size in {"wide.png": (83, 55), "tall.png": (19, 30)}.items():
        noise = torch.randint(256, (size[1], size[0], 3), dtype=torch.uint8)
        Image.fromarray(noise.numpy()).save(folder / name)
        images.append(transform(Image.open(folder / name)))
    upright = Image.open(folder / "tall.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    sideways.save(folder / "sideways.jpg", exif=exif, quality=100, subsampling=0)
    return {"logits": model.float().eval()(torch.stack(images)).detach()}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    expected: dict[str, torch.Tensor] = {}
    for make in (gpt2, bert, resnet):
        torch.manual_seed(0)
        results = make(FOLDER / make.__name__)
        expected |= {f"{make.__name__}.{key}": x.contiguous() for key, x in results.items()}
    save_file(expected, FOLDER / "expected.safetensors")
    for path in FOLDER.rglob("tokenizer.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes())))  # on one line


if __name__ == "__main__":
    main()
