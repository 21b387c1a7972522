#!/usr/bin/env python3
"""Checks that each program in tests/mistakes fails to compile, with the advice that it expects.

A line `//! says: WORDS` must be in the compiler's messages, and a line `//! not: WORDS` must not.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def library() -> Path:
    """flodl, as the workspace's tests have it."""
    command = ["cargo", "build", "--all-targets", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    files = (Path(name) for line in lines for name in json.loads(line).get("filenames", []))
    return next(
        file for file in files if file.match("libflodl-*.rlib") or file.match("libflodl.rlib")
    )


def faults(program: Path, flodl: Path) -> list[str]:
    dependencies = flodl.parent if flodl.parent.name == "deps" else flodl.parent / "deps"
    with tempfile.TemporaryDirectory() as scratch:
        command = ["rustc", "--edition=2024", "--emit=metadata", f"--out-dir={scratch}"]
        command += [f"--extern=flodl={flodl}", f"-Ldependency={dependencies}", str(program)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    # The compiler quotes source, and so might quote the expectations themselves.
    said = "\n".join(line for line in finished.stderr.splitlines() if "//!" not in line)
    wrong = ["it compiles"] if finished.returncode == 0 else []
    for line in program.read_text().splitlines():
        kind, _, words = line.partition(": ")
        if kind in ("//! says", "//! not") and (words in said) != (kind == "//! says"):
            wrong.append(f"expected `{line}`, and got:\n{said}")
    return wrong


def main() -> None:
    flodl, programs = library(), sorted(ROOT.glob("tests/mistakes/*.rs"))
    wrong = [f"{program.name}: {fault}" for program in programs for fault in faults(program, flodl)]
    if wrong:
        sys.exit("\n".join(wrong))
    print(f"{len(programs)} mistakes get their advice")


if __name__ == "__main__":
    main()
