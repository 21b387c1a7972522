#!/usr/bin/env python3
"""Fails if an operation, a loss, a layer, an initialiser, a distribution, an optimizer or a
schedule has no case in tests/api/parity. Run `cargo doc` first.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "target/doc/flodl"
CASE_FILES = ("ops.rs", "objects.rs")

# These compute nothing that PyTorch could be asked for, and have tests of their own.
NOT_OPERATIONS = {
    *("shape", "dims", "size", "ndim", "numel", "strides", "is_contiguous", "dtype", "device"),
    *("options", "data_ptr", "from_slice", "copy_from_slice", "copy_to_slice", "to_vec", "item"),
    *("empty", "download", "requires_grad", "set_requires_grad", "with_grad", "is_leaf", "grad"),
    *("set_grad", "clear_grad", "backward", "backward_with", "retain_grad", "register_hook"),
    *("to_dlpack", "from_dlpack", "from_raw_parts"),
}
NOT_INITIALISERS = {"skip", "options", "with_options"}
NOT_LOSSES = {"linear_layers"}


def methods(page: str, after: str, before: str) -> set[str]:
    text = (DOCS / page).read_text().split(after, 1)[1].split(before, 1)[0]
    return set(re.findall(r'id="method\.(\w+)"', text))


def pages(pattern: str, containing: str = "") -> set[str]:
    chosen = (path for path in DOCS.glob(pattern) if containing in path.read_text())
    return {path.stem.split(".")[1] for path in chosen}


def main() -> None:
    tensor = methods("struct.Tensor.html", 'id="implementations"', 'id="trait-implementations"')
    curves = methods("optim/struct.Schedule.html", 'id="impl-Schedule"', 'id="impl-Schedule-1"')
    aliases = pages("nn/type.*")
    # A loss's struct is called by its function, and a layer over any number of axes by its aliases.
    layers = pages("nn/struct.*", 'id="method.forward"') - pages("nn/struct.*Loss.*")
    layers -= {name[:-2] for name in aliases} | {"ChannelDropout"}
    wanted = {
        "operations and losses": (tensor - NOT_OPERATIONS) | (pages("nn/fn.*") - NOT_LOSSES),
        "initialisers": {f"init::{name}" for name in pages("nn/init/fn.*") - NOT_INITIALISERS},
        "layers": layers | aliases,
        "distributions": pages("distributions/struct.*"),
        "optimizers": pages("optim/type.*") - {"State"} | {"Lbfgs"},
        "schedules": {f"Schedule::{name}" for name in curves},
    }
    cases = "".join((ROOT / "tests/api/parity" / name).read_text() for name in CASE_FILES)
    calls = re.findall(r"^ +((\w+)(?:\.|::)(\w+))\(.*;$", cases, re.MULTILINE)
    covered = {name for call in calls for name in call}
    for kind, names in wanted.items():
        if names - covered or not names:
            sys.exit(f"{kind} with no case: {sorted(names - covered)}")
        print(f"each of {len(names)} {kind} has a case")


if __name__ == "__main__":
    main()
