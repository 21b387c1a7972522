#!/usr/bin/env python3
"""Draws the speed-ups in the first table of docs/performance.md as docs/speed.svg."""

import itertools
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, LEFT, TOP, ROW, UNIT = 640, 100, 44, 28, 215
TITLE = "Training steps on an H100: speed against torch.compile with a captured graph"


def speed_ups() -> dict[str, float]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: line[:1] != "|", lines))
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    return {row[0]: float(row[head.index("speed-up")].removesuffix("x")) for row in rows}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    ratios = speed_ups()
    bottom = TOP + ROW * len(ratios)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(12, 24, TITLE)]
    for y, (name, ratio) in zip(itertools.count(TOP, ROW), ratios.items()):
        parts += [
            text(LEFT - 8, y + 15, name, "end"),
            f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="20" fill="#d9772b"/>',
            text(LEFT + ratio * UNIT + 6, y + 15, f"{ratio:.2f}x"),
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        text(LEFT + UNIT, bottom + 16, "PyTorch", "middle"),
    ]
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    (DOCS / "speed.svg").write_text("\n".join([start, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
