#!/usr/bin/env python3
"""Compares each crate's API with its public-api.txt, a line to an entry. Run `cargo doc` first.

`--add` writes new entries to the list. None is ever taken out, since programs may rest on it.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "target/doc"
CRATES = ["flodl", "flodl-models"]

SECTION = re.compile(r'<h2 id="([\w-]+)[^"]*" class="[^"]*section-header')
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h[34] class="code-header">(.*?)</h[34]>', re.DOTALL)
IMPLEMENTATION = re.compile(r"type|impl(?!.* StructuralPartialEq )")
FIELD = re.compile(r'<span id="structfield\.[^>]*>.*?<code>(.*?)</code>', re.DOTALL)
VARIANT_FIELD = re.compile(
    r'<span id="variant\.(\w+)\.field\.[^>]*>.*?<code>(.*?)</code>', re.DOTALL
)


def plain(markup: str) -> str:
    """On one line, however rustdoc has wrapped it."""
    text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    text = " ".join(text.replace("ⓘ", "").split())
    return text.replace("( ", "(").replace(", )", ")").rstrip(",;")


def entries(page: Path) -> Iterator[str]:
    folders = page.relative_to(DOCS).parts[1:-1]
    item = "::".join([*folders, page.stem.split(".")[1]])
    head, *sections = SECTION.split(page.read_text())
    # A page without one redirects from a private module.
    for declaration in DECLARATION.findall(head):
        yield f"{item}: {re.split(' {|; //', plain(declaration))[0]}"
    for section, body in zip(sections[::2], sections[1::2], strict=True):
        headers = [plain(header) for header in HEADER.findall(body)]
        match section:
            case "fields":
                yield from (f"{item}: field {plain(field)}" for field in FIELD.findall(body))
            case "implementations" | "variants":
                yield from (f"{item}: {header}" for header in headers)
                for variant, field in VARIANT_FIELD.findall(body):
                    yield f"{item}: field of {variant} {plain(field)}"
            case _ if section.startswith("provided-"):
                yield from (f"{item}: {header}" for header in headers)
            case "trait-implementations" | "foreign-impls":
                yield from (f"{item}: {h}" for h in headers if IMPLEMENTATION.match(h))
            case "synthetic-implementations":
                yield from (f"{item}: {h}" for h in headers if re.search(" (Send|Sync) for", h))
            case _ if section.startswith("required-"):
                # On one line, since another would break users' implementations.
                yield f"{item}: requires {'; '.join(headers)}"


def agrees(crate: str) -> bool:
    pages, path = (
        (DOCS / crate.replace("-", "_")).glob("**/*.*.html"),
        ROOT / crate / "public-api.txt",
    )
    found = {entry for page in pages for entry in entries(page)}
    listed = set(path.read_text().splitlines())
    if sys.argv[1:] == ["--add"]:
        listed |= found
        path.write_text("".join(f"{entry}\n" for entry in sorted(listed)))
    for entries_at_fault, fault in [
        (listed - found, "These are gone or have changed, which may break programs:"),
        (found - listed, "These are new. If they are to stay for good, run this with --add:"),
    ]:
        if entries_at_fault:
            print(fault, *sorted(entries_at_fault), sep="\n  ", file=sys.stderr)
    if listed == found:
        print(f"the public API of {crate} has the {len(listed)} entries of its list")
    return listed == found


if __name__ == "__main__":
    sys.exit(not all([agrees(crate) for crate in CRATES]))
