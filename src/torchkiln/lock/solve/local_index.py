"""A small wheel index on disk that uv reads before any other.

A package with a page here comes from here alone. That is how torch is tied to its flavor, and how
uv learns what conda installs.
"""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from html import escape
from pathlib import Path

from torchkiln.net.index import Link

UNDATED = date(2000, 1, 1)
"""Files with no date get this one, since --as-of would hide them from uv. Torch has been filtered by date already."""


@dataclass(frozen=True)
class Stub:
    """All that uv needs to know of a package that it will not install."""

    name: str
    version: str
    requires: tuple[str, ...] = ()


def write_page(path: Path, links: Iterable[Link]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page_text(links), encoding="utf-8")


def page_text(links: Iterable[Link]) -> str:
    anchors = []
    for link in links:
        attributes = {
            "href": link.url + (f"#sha256={link.sha256}" if link.sha256 else ""),
            "data-upload-time": f"{link.uploaded or UNDATED}T00:00:00Z",
            "data-requires-python": link.requires_python,
            "data-core-metadata": "true" if link.has_metadata else "",
            "data-yanked": "withdrawn" if link.yanked else "",
        }
        written = " ".join(f'{key}="{escape(value)}"' for key, value in attributes.items() if value)
        anchors.append(f"<a {written}>{escape(link.filename)}</a>\n")
    return f"<!DOCTYPE html><html><body>\n{''.join(anchors)}</body></html>\n"


def write_stub(folder: Path, stub: Stub) -> Link:
    """Write a wheel that holds only metadata."""
    stem = f"{stub.name.replace('-', '_')}-{stub.version}"
    extras = sorted({name for line in stub.requires for name in re.findall(r"extra *== *['\"]([^'\"]+)", line)})
    metadata = [
        *("Metadata-Version: 2.1", f"Name: {stub.name}", f"Version: {stub.version}"),
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f"Requires-Dist: {line}" for line in stub.requires),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{name},,\n" for name in wheel.namelist()))
    return Link(path.name, path.as_uri())
