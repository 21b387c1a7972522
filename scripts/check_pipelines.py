#!/usr/bin/env python3
"""Checks the `hpss` and `event_camera` examples against librosa and eventcv, on files of your own.

The Python that runs this must have librosa 0.11 and eventcv 1.0.7.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FPS = 25
# flodl's flags, and eventcv's arguments for the same sensor.
QUIET = {"sigma_thres": 0.0, "shot_noise_rate_hz": 0.0}
IDEAL = {**QUIET, "refractory_us": 0, "cutoff_hz": 0.0, "leak_rate_hz": 0.0}
SENSORS: dict[str, dict[str, object]] = {
    "--ideal": {**IDEAL, "upsample": "off"},
    "--ideal --sub-steps 7 --off-threshold 0.3": {**IDEAL, "upsample": "7", "neg_thres": 0.3},
    "--mismatch 0 --shot-noise-hz 0": dict(QUIET),
}


def example(args: argparse.Namespace, name: str, *arguments: object) -> None:
    cargo = ["cargo", "run", "--quiet", "--release", "--example", name, "--"]
    program = [args.examples / name] if args.examples else cargo
    command = [*program, *arguments, "--device", args.device]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def separation_matches(args: argparse.Namespace, folder: Path) -> bool:
    import librosa

    example(args, "hpss", args.sound, folder)
    signal, _ = librosa.load(args.sound, sr=None, mono=False)
    errors = []
    for name, theirs in zip(("harmonic", "percussive"), librosa.effects.hpss(signal), strict=True):
        ours, _ = librosa.load(folder / f"{name}.wav", sr=None, mono=False)
        errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        share = np.square(ours).sum() / np.square(signal).sum()
        print(f"{name}: {errors[-1]:.1e} from librosa's, with {share:.4f} of the energy")
    return all(error < 1e-4 for error in errors)


def events_match(args: argparse.Namespace, folder: Path, flags: str) -> bool:
    import eventcv

    out = folder / "events.npy"
    common = ["--fps", FPS, "--out", out, "--timing", "eventcv"]
    example(args, "event_camera", args.frames, *common, *flags.split())
    ours = np.load(out)
    theirs = eventcv.simulate(np.load(args.frames), fps=FPS, device="cpu", **SENSORS[flags]).numpy()
    is_same = bool(np.array_equal(ours, theirs))
    print(f"{flags}: {len(ours)} events, eventcv {len(theirs)}; {'same' if is_same else 'UNLIKE'}")
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sound", type=Path, help="a recording")
    parser.add_argument("--frames", type=Path, help="a .npy stack of 8-bit frames")
    parser.add_argument("--examples", type=Path, help="a folder with the examples, already built")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if not args.sound and not args.frames:
        parser.error("give --sound, --frames or both")
    with tempfile.TemporaryDirectory() as name:
        results = [separation_matches(args, Path(name))] if args.sound else []
        results += [events_match(args, Path(name), flags) for flags in SENSORS if args.frames]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
