#!/usr/bin/env python3
"""Tabulates the speed of flodl's two pipelines beside their references, on one machine.

Separation runs against librosa on the CPU, and against plain PyTorch operations on a GPU. The event
camera runs against eventcv's CPU path. The Python that runs this must have those that are compared.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

RATE, FRAME, HOP, MEDIAN = 22050, 2048, 512, 31
# The seconds of each run, and the samples or events in one.
Runs = tuple[list[float], int]


def timed(work: Callable[[], int], runs: int) -> Runs:
    items, seconds = work(), []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds, items


def flodl(args: argparse.Namespace, pipeline: str, file: Path, device: str) -> Runs:
    features = ["--features=cuda"] * (device != "cpu")
    cargo = ["cargo", "bench", "--quiet", *features, "--bench", "pipelines", "--"]
    program = [args.binary.resolve()] if args.binary else cargo
    command = [*program, pipeline, file.resolve(), "--device", device, "--runs", args.runs]
    result = json.loads(subprocess.check_output(list(map(str, command))))
    return result["seconds"], result["items"]


def with_librosa(file: Path) -> Callable[[], int]:
    import librosa

    signal = np.load(file)
    return lambda: len(librosa.effects.hpss(signal)[0])


def with_pytorch(file: Path) -> Callable[[], int]:
    import torch

    signal = torch.from_numpy(np.load(file)).cuda()
    window = torch.hann_window(FRAME, device="cuda")

    def median(rows: torch.Tensor) -> torch.Tensor:
        wide = torch.nn.functional.pad(rows.unsqueeze(0), [MEDIAN // 2] * 2, "reflect").squeeze(0)
        return wide.unfold(1, MEDIAN, 1).median(dim=2).values

    def work() -> int:
        spectrum = torch.stft(signal, FRAME, HOP, window=window, return_complex=True)
        size = spectrum.abs()
        tones, beats = median(size).square(), median(size.T).T.square()
        share = tones / (tones + beats + 1e-10)
        for mask in (share, 1 - share):
            torch.istft(spectrum * mask, FRAME, HOP, window=window)
        torch.cuda.synchronize()
        return len(signal)

    return work


def with_eventcv(file: Path) -> Callable[[], int]:
    import eventcv

    frames = np.load(file)
    return lambda: len(eventcv.simulate(frames, fps=25, device="cpu"))


def table(unit: str, rows: dict[str, Runs]) -> None:
    print(f"\n| | median, ms | range, ms | million {unit} / s | speed-up |\n|---|---|---|---|---|")
    rates = [items / statistics.median(seconds) for seconds, items in rows.values()]
    for (name, (seconds, _)), rate in zip(rows.items(), rates, strict=True):
        low, middle, high = (f"{1e3 * of(seconds):.4g}" for of in (min, statistics.median, max))
        print(f"| {name} | {middle} | {low} to {high} | {rate / 1e6:.4g} | {rate / rates[0]:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="a built benchmark, for a host without Rust")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=int, default=600, help="of noise to separate, or 0")
    parser.add_argument("--frames", type=Path, help="a .npy stack of 8-bit frames")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if args.seconds:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "noise.npy"
            np.save(file, np.random.default_rng(0).standard_normal(RATE * args.seconds, np.float32))
            name, reference = ("PyTorch", with_pytorch) if on_gpu else ("librosa", with_librosa)
            rows = {name: timed(reference(file), args.runs)}
            table("samples", rows | {"flodl": flodl(args, "hpss", file, args.device)})
    if args.frames:
        rows = {"eventcv, CPU": timed(with_eventcv(args.frames), args.runs)}
        rows["flodl, CPU"] = flodl(args, "events", args.frames, "cpu")
        if on_gpu:
            rows["flodl, GPU"] = flodl(args, "events", args.frames, "cuda")
            rows["flodl, GPU, with rows copied to the host"] = flodl(
                args, "rows", args.frames, "cuda"
            )
        table("events", rows)


if __name__ == "__main__":
    main()
