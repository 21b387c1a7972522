#!/usr/bin/env python3
"""Writes tests/api/files/pipelines.npz: small inputs, and librosa's and eventcv's results."""

from pathlib import Path

import eventcv
import librosa
import numpy as np

FILE = Path(__file__).resolve().parent.parent / "tests/api/files/pipelines.npz"
RATE, FRAMING = 8000, {"n_fft": 128, "hop_length": 32}


def sound(random: np.random.Generator) -> dict[str, np.ndarray]:
    """Two channels of a tone, clicks and noise, which end between two hops."""
    time = np.arange(1517)
    signal = np.sin([0.3 * time, 0.9 * time]) + 3 * (time % 400 == 150)
    signal = (signal + 0.05 * random.standard_normal(signal.shape)).astype(np.float32)
    unusual = {"kernel_size": (9, 65), "power": 1.5, "margin": (2.0, 3.0)}
    return {
        "signal": signal,
        "stft": librosa.stft(signal[0], **FRAMING),
        "unpadded": librosa.stft(signal[0], n_fft=101, hop_length=77, center=False),
        "mel": librosa.feature.melspectrogram(y=signal, sr=RATE, n_mels=12, fmin=90, **FRAMING),
        "parts": np.stack(librosa.effects.hpss(signal, **FRAMING)),
        "unusual_parts": np.stack(librosa.effects.hpss(signal, **FRAMING, **unusual)),
    }


def video(random: np.random.Generator) -> dict[str, np.ndarray]:
    frames = random.integers(0, 256, (4, 5, 7, 3), np.uint8)
    quiet = {"sigma_thres": 0.0, "shot_noise_rate_hz": 0.0, "device": "cpu"}
    # Over minutes, a microsecond shows the last bit of an f32.
    slow = {"cutoff_hz": 0.0071, "leak_rate_hz": 0.0317, "neg_thres": 0.3, "upsample": "5"}
    grey = np.ascontiguousarray(frames[..., 0])
    return {
        "frames": frames,
        "events": eventcv.simulate(frames, fps=400, **quiet).numpy().astype(np.int64),
        "slow_events": eventcv.simulate(grey, fps=0.0119, **quiet, **slow).numpy().astype(np.int64),
    }


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    np.savez_compressed(FILE, allow_pickle=False, **sound(generator), **video(generator))
