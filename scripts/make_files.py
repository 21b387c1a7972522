#!/usr/bin/env python3
"""Writes the small files in tests/api/files with PyTorch, NumPy and safetensors.

With `--check FOLDER`, it reads back what the test that calls it wrote there.
"""

import argparse
import json
import os
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

FOLDER = Path(__file__).resolve().parent.parent / "tests/api/files"
COMMON = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


def counting(dtypes: list[str]) -> dict[str, torch.Tensor]:
    return {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in dtypes}


class Hostile:
    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.system, ("echo ran",)


def write() -> None:
    FOLDER.mkdir(exist_ok=True)
    every = counting([*COMMON, "bfloat16", "complex64"])
    safetensors.torch.save_file(every, FOLDER / "dtypes.safetensors")
    torch.save(OrderedDict(every), FOLDER / "dtypes.pt")
    torch.save(every, FOLDER / "dtypes-old.pt", _use_new_zipfile_serialization=False)
    arrays = {name: tensor.numpy() for name, tensor in counting([*COMMON, "complex64"]).items()}
    swapped = {name: x.astype(x.dtype.newbyteorder(">"), order="F") for name, x in arrays.items()}
    np.savez_compressed(FOLDER / "dtypes-big-fortran.npz", **swapped)
    np.save(FOLDER / "unsigned.npy", np.array([0, 2**32 - 1], ">u4"))
    np.save(FOLDER / "objects.npy", np.array([{}], object))

    bytes_ = torch.arange(256, dtype=torch.uint8)
    small = {
        name: bytes_.clone().view(getattr(torch, f"float8_{name}")) for name in ("e4m3fn", "e5m2")
    }
    exact = {f"{name} exact": tensor.bfloat16() for name, tensor in small.items()}
    safetensors.torch.save_file(small | exact, FOLDER / "float8.safetensors")

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters(), 0.0)
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    whole = torch.arange(12.0)
    run = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [whole, whole[2:8].view(2, 3).T, torch.nn.Parameter(whole[5]), whole[:0]],
        "notes": ("größe", -(2**40), 0.25, None, torch.Size([7]), torch.float16),
    }
    torch.save(run, FOLDER / "run.pt")
    torch.save(run, FOLDER / "run-protocol-5.pt", pickle_protocol=5)
    torch.save(run, FOLDER / "run-old.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Linear(1, 1), FOLDER / "whole-model.pt")
    marked = [torch.ones(1), torch.nn.Parameter(torch.ones(1))]
    for tensor in marked:
        tensor.is_marked = True
    counts = [Counter([30, 30]), defaultdict(list, a=[]), 2**64 - 1]
    torch.save({"marked": marked, "counts": counts}, FOLDER / "notes.pt")
    marked[1].hidden = torch.ones(1)
    torch.save(marked, FOLDER / "hidden.pt")
    torch.save([torch.ones(1).expand(2**33)], FOLDER / "expanded.pt")
    torch.save({"weight": torch.ones(1), "extra": Hostile()}, FOLDER / "hostile.pt")


def check(folder: Path) -> None:
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {key: safetensors.torch.load_file(folder / name)[key] for key, name in index.items()}
    arrays = {key: torch.from_numpy(x) for key, x in np.load(folder / "all.npz").items()}
    for found in (safetensors.torch.load_file(folder / "all.safetensors"), shards, arrays):
        torch.testing.assert_close(found, counting([*COMMON, "complex64"]), rtol=0, atol=0)
    np.testing.assert_array_equal(np.load(folder / "one.npy"), np.float32(7), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    folder = parser.parse_args().check
    check(folder) if folder else write()


if __name__ == "__main__":
    main()
