#!/usr/bin/env python3
"""Packs the tests, examples and benchmarks for a GPU host that has PyTorch but no Rust.

It builds them with CUDA, and writes bundle/binaries.tar.xz and bundle/run. Copy that folder to the
host, and see `bundle/run --help`. Arguments such as `tests/api` or `'examples/*'` build only those.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "bundle"

# The tests of the other packages concern the build, and need its tools.
PACKAGES = ["flodl", "flodl-workspace", "flodl-first", "flodl-pretrained"]
# For each kind of Cargo's targets, its folder in the bundle.
FOLDERS = {"example": "examples", "bench": "benches", "test": "tests", "lib": "tests"}

Target = dict[str, Any]


def cargo(*arguments: str) -> list[Any]:
    """The JSON objects that it prints."""
    finished = subprocess.run(["cargo", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if finished.returncode != 0:
        sys.exit(finished.returncode)
    return [json.loads(line) for line in finished.stdout.splitlines()]


def name_of(target: Target) -> str:
    return f"{FOLDERS.get(target['kind'][0])}/{target['name']}"


def chosen(patterns: list[str]) -> Iterator[tuple[str, Target]]:
    """Each target that a pattern stands for, with its package."""
    [metadata] = cargo("metadata", "--no-deps", "--format-version=1")
    for package in (own for own in metadata["packages"] if own["name"] in PACKAGES):
        for target in (own for own in package["targets"] if own["kind"][0] in FOLDERS):
            if any(fnmatch(name_of(target), pattern) for pattern in patterns):
                yield package["name"], target


def build(patterns: list[str]) -> dict[str, Path]:
    """The binaries, by their names in the bundle."""
    targets = list(chosen(patterns))
    if not targets:
        sys.exit(f"no test, example or benchmark is named {' or '.join(patterns)}")
    common = ["--release", "--features=cuda", "--message-format=json-render-diagnostics"]
    common += sorted({f"--package={package}" for package, _ in targets})
    kinds = [(target["kind"][0], target["name"]) for _, target in targets]
    flags = [f"--{kind}={name}" for kind, name in kinds if kind != "lib"]
    messages = cargo("build", *common, *flags) if flags else []
    if len(flags) < len(kinds):
        messages += cargo("test", "--no-run", "--lib", *common)
    built = (message for message in messages if message.get("executable"))
    names = {name_of(target) for _, target in targets}
    paths = {name_of(message["target"]): Path(message["executable"]) for message in built}
    return {name: path for name, path in paths.items() if name in names}


def main() -> None:
    binaries = build(sys.argv[1:] or ["*"])
    BUNDLE.mkdir(exist_ok=True)
    archive = BUNDLE / "binaries.tar.xz"
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz", preset=3) as tar:
        stripped = Path(scratch) / "binary"
        for name, binary in sorted(binaries.items()):
            subprocess.run(["strip", "-o", stripped, binary], check=True)
            tar.add(stripped, name)
        for script in [*ROOT.glob("benches/*.py"), *ROOT.glob("scripts/check_p*.py")]:
            tar.add(script, script.relative_to(ROOT))
        tar.add(ROOT / "tests/pretrained/tiny", "models")
        tar.add(ROOT / "README.md", "text.txt")
        tar.add(ROOT / "tests/api/exported/files", "exports")
        tar.add(ROOT / "tests/api/files/tone.flac", "media/tone.flac")
        for number in (1, 2):
            tar.add(ROOT / "docs/report.png", f"media/frames/{number}.png")
    shutil.copy(ROOT / "scripts/run-bundle", BUNDLE / "run")
    print(f"{archive}: {len(binaries)} binaries, {archive.stat().st_size >> 10} KiB")


if __name__ == "__main__":
    main()
