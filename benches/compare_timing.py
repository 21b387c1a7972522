#!/usr/bin/env python3
"""Tabulates flodl's kernel timings beside CUPTI's, plain events' and Triton's, in microseconds.

The Python that runs this must have torch and triton.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from triton.testing import do_bench


def work(kind: str, size: int) -> Callable[[], object]:
    if kind == "matmul":
        matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
        return lambda: matrix @ matrix
    x = torch.randn(size if kind == "add" else size // 4, device="cuda")
    return (lambda: x + x) if kind == "add" else x.clone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="a built benchmark, for a host without Rust")
    args = parser.parse_args()
    cargo = ["cargo", "bench", "--quiet", "--features", "cuda", "--bench", "timing"]
    command = [str(args.binary.resolve())] if args.binary else cargo
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    print("| kernel | L2 | CUPTI | flodl | error | plain events | Triton |")
    print("|---|---|---|---|---|---|---|")
    for row in map(json.loads, lines.splitlines()):
        kind, size, cupti, flodl = row["kind"], row["size"], row["cupti"], row["flodl"]
        # Triton always flushes the cache.
        triton = do_bench(work(kind, size), return_mode="median") if row["flushed"] else None
        error = f"{flodl - cupti:+.2f}" if cupti < 33 else f"{flodl / cupti - 1:+.1%}"
        decimals = 2 if cupti < 100 else 0
        times = [cupti, flodl, row["plain"], triton and 1e3 * triton]
        cells = [f"{time:,.{decimals}f}" if time else "" for time in times]
        cache = "flushed" if row["flushed"] else "warm"
        print(f"| {' | '.join([f'{kind} {size:,}', cache, *cells[:2], error, *cells[2:]])} |")


if __name__ == "__main__":
    main()
