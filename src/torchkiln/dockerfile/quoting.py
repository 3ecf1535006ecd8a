"""Text as shell words that Apptainer's parser leaves alone.

That parser ignores quoting: `{{ x }}`, `Bootstrap:` and a line that starts with % are live everywhere.
An empty pair of quotes breaks them up and means nothing to the shell.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import product

_LIVE = re.compile(r"(?<=\{)(?=\{)|(?<=bootstrap)(?=\s*:)|(?<=\n)(?=[^\S\n]*%)", re.IGNORECASE)
_WILDCARD = re.compile(r"(\*|\?|\[[^\]/]+\])")


def quote(text: str) -> str:
    return _LIVE.sub("''", shlex.quote(text))


def double_quote(text: str) -> str:
    """Quote text for the inside of ${X:-...}, where shells disagree about single quotes."""
    return _LIVE.sub('""', '"' + re.sub(r'([$`"\\])', r"\\\1", text) + '"')


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def quote_pieces(pieces: Iterable[str]) -> str:
    """Return one word over several lines, broken where the Dockerfile broke it."""
    return "\\\n".join(f"'{quoted}'" if (quoted := quote(piece)) == piece else quoted for piece in pieces)


def comment(text: str) -> str:
    return ("#" if text[:1] in ("", "#") else "# ") + _LIVE.sub("\\\\", " ".join(text.split()))


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def glob_words(path: str) -> Iterator[str]:
    """Yield shell patterns for one of Docker's, whose wildcards also match a leading dot."""
    for parts in product(*map(_spellings, path.split("/"))):
        yield "/".join(parts)


def _spellings(part: str) -> list[str]:
    pieces = _WILDCARD.split(part)
    written = "".join(_wildcard(piece) if n % 2 else piece and quote(piece) for n, piece in enumerate(pieces))
    return [written, f".{written}"] if part.startswith("*") else [written]


def _wildcard(piece: str) -> str:
    if not piece.startswith("["):
        return piece
    negation, members = ("!", piece[2:-1]) if piece[1] == "^" else ("", piece[1:-1])
    return f"[{negation}{re.sub(r'[^A-Za-z0-9.-]', lambda found: quote(found[0]), members)}]"
