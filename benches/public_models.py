"""Models of timm and transformers at their published sizes, with random weights.

flodl runs their exports. Each takes one tensor and gives rows of logits, and has its dropout on.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], Tensor]
    targets: int
    classes: int
    bf16: bool


class Logits(nn.Module):
    """Gives a transformers model the one tensor under each of these names."""

    def __init__(self, kind: str, head: str, names: list[str], settings: dict[str, object]) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
        self.model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        self.names = names

    def forward(self, x: Tensor) -> Tensor:
        return self.model(**dict.fromkeys(self.names, x)).logits.flatten(0, 1)


def vision(name: str, batch: int) -> Workload:
    def model() -> nn.Module:
        import timm

        return timm.create_model(name)

    return Workload(model, lambda: torch.randn(batch, 3, 224, 224), batch, 1000, True)


def text(kind: str, head: str, shape: tuple[int, int], words: int, **settings: object) -> Workload:
    names = ["input_ids", "decoder_input_ids"] if head == "Seq2SeqLM" else ["input_ids"]
    return Workload(
        lambda: Logits(kind, head, names, {"vocab_size": words} | settings),
        lambda: torch.randint(words, shape),
        shape[0] * shape[1],
        words,
        True,
    )


def speech() -> nn.Module:
    """Without what would break the graph: masking, dropping layers, and the input's gradient."""
    model = Logits("wav2vec2", "CTC", ["input_values"], {"apply_spec_augment": False})
    for part in ("feature_extractor", "encoder"):
        model.get_submodule(f"model.wav2vec2.{part}").training = False
    return model


QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}

PUBLIC_MODELS = {
    "regnety-3.2gf": vision("regnety_032", 64),
    "efficientnet-b0": vision("efficientnet_b0", 128),
    "convnext-tiny": vision("convnext_tiny", 128),
    "vit-base": vision("vit_base_patch16_224", 64),
    "swin-tiny": vision("swin_tiny_patch4_window7_224", 64),
    "bert-base": text("bert", "MaskedLM", (32, 512), 30522),
    "gpt2-small": text("gpt2", "CausalLM", (8, 1024), 50257),
    "qwen3-0.6b": text("qwen3", "CausalLM", (4, 1024), 151936, **QWEN3),
    "t5-small": text("t5", "Seq2SeqLM", (32, 256), 32128),
    # Ten seconds at 16 kHz make 499 frames.
    "wav2vec2-base": Workload(speech, lambda: torch.randn(8, 160_000), 8 * 499, 32, True),
    # These four were kept aside while the compiler was tuned.
    "densenet121": vision("densenet121", 64),
    "mixer-base": vision("mixer_b16_224", 64),
    "albert-base": text("albert", "MaskedLM", (32, 512), 30000, **BASE),
    "pythia-160m": text("gpt_neox", "CausalLM", (8, 1024), 50304, num_hidden_layers=12, **BASE),
}
