#!/usr/bin/env python3
"""Runs flodl's and PyTorch's training benchmarks in turn, and prints how they compare.

The Python that runs this must have torch. Each figure is the median over the runs, and each run has
a process of its own, so that its peak memory is its own. Both sides start with empty kernel caches,
so the start-up times are those of the first runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

# Each of flodl's modes, and the PyTorch mode that it is compared with.
RIVALS = {
    "cuda": {"eager": "eager", "graph": "graph", "compiled": "compile-graph"},
    "cpu": {"eager": "eager"},
}

WORKLOADS = {
    "cuda": ["mlp", "convnet", "recurrent", "char-gpt", "gpt2", "resnet50", "llama", "mobilenet"],
    "cpu": ["mlp", "convnet", "recurrent"],
}

Run = dict[str, float]


def build(device: str) -> Path:
    features = ["--features", "cuda"] if device == "cuda" else []
    cargo = [
        "cargo",
        "bench",
        "--no-run",
        "--message-format=json",
        "--bench",
        "training",
        *features,
    ]
    messages = subprocess.check_output(cargo, cwd=HERE.parent).splitlines()
    return Path(next(filter(None, (json.loads(line).get("executable") for line in messages))))


def measure(command: list[str], cache: str) -> Run:
    caches = ["FLODL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]
    environment = os.environ | {name: f"{cache}/{name}" for name in caches}
    finished = subprocess.run(
        command, env=environment, cwd=HERE.parent, stdout=subprocess.PIPE, text=True, check=False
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
    flodl = [str(args.binary.resolve() if args.binary else build(args.device))]
    pytorch = [sys.executable, str(HERE / "pytorch_steps.py")]

    print("| workload | flodl | ms per step | PyTorch | ms per step | speed-up | MiB | ready, s |")
    print("|---|---|---|---|---|---|---|---|")
    for workload in args.workloads or WORKLOADS[args.device]:
        for mode, rival in rivals:
            common = ["--device", args.device, workload, "--modes"]
            ours, theirs = [], []
            with tempfile.TemporaryDirectory() as cache:
                for _ in range(args.runs):
                    ours.append(measure([*flodl, *common, mode], f"{cache}/flodl"))
                    theirs.append(measure([*pytorch, *common, rival], f"{cache}/pytorch"))
            ratio = median(theirs, "step_ms") / median(ours, "step_ms")
            peaks = ""
            if args.device == "cuda":
                peaks = f"{median(ours, 'peak_mib'):,.0f} against {median(theirs, 'peak_mib'):,.0f}"
            ready = f"{ours[0]['ready_s']} against {theirs[0]['ready_s']}"
            row = [workload, mode, times(ours), rival, times(theirs), f"{ratio:.2f}x", peaks, ready]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
