#!/usr/bin/env python3
"""Runs flodl's and PyTorch's training benchmarks in turn, and prints how they compare.

The Python that runs this must have torch. Each figure is the median over the runs, and each run has
a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

# Each of flodl's modes, and the PyTorch mode that it is compared with.
RIVALS = {
    "cuda": {"eager": "eager", "compiled": "graph", "fused": "compile-graph"},
    "cpu": {"eager": "eager"},
}

WORKLOADS = {
    "cuda": ["mlp", "convnet", "recurrent", "char-gpt", "gpt2", "resnet50"],
    "cpu": ["mlp", "convnet", "recurrent"],
}

Run = dict[str, float]


def measure(command: list[str]) -> Run:
    finished = subprocess.run(
        command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True, check=False
    )
    if finished.returncode != 0:
        sys.exit(f"failed: {' '.join(command)}")
    print(finished.stdout, end="", file=sys.stderr)
    run: Run = json.loads(finished.stdout)
    return run


def median(runs: list[Run], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def times(runs: list[Run]) -> str:
    each = [run["step_ms"] for run in runs]
    return f"{statistics.median(each):.4g} ({min(each):.4g} to {max(each):.4g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--device", choices=RIVALS, default="cpu")
    parser.add_argument("--mode", choices=RIVALS["cuda"], help="only this one of flodl's")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--binary", type=Path, help="a built benchmark, for a host without Rust")
    args = parser.parse_args()

    rivals = [pair for pair in RIVALS[args.device].items() if args.mode in (None, pair[0])]
    features = ["--features", "cuda"] if args.device == "cuda" else []
    cargo = ["cargo", "bench", "--quiet", *features, "--bench", "training", "--"]
    flodl = [str(args.binary.resolve())] if args.binary else cargo
    pytorch = [sys.executable, str(HERE / "pytorch_steps.py")]

    print("| workload | flodl | ms per step | PyTorch | ms per step | speed-up | peak MiB |")
    print("|---|---|---|---|---|---|---|")
    for workload in args.workloads or WORKLOADS[args.device]:
        for mode, rival in rivals:
            common = ["--device", args.device, workload, "--modes"]
            ours, theirs = [], []
            for _ in range(args.runs):
                ours.append(measure([*flodl, *common, mode]))
                theirs.append(measure([*pytorch, *common, rival]))
            ratio = median(theirs, "step_ms") / median(ours, "step_ms")
            peaks = ""
            if args.device == "cuda":
                peaks = f"{median(ours, 'peak_mib'):,.0f} against {median(theirs, 'peak_mib'):,.0f}"
            row = [workload, mode, times(ours), rival, times(theirs), f"{ratio:.2f}x", peaks]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
