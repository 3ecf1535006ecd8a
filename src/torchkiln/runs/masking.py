"""Keeping secrets out of records. A record has <secret NAME> in a secret's place, and a replay fills in $NAME."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.dockerfile.build_args import may_be_secret

_PLACEHOLDER = re.compile(r"<secret (\w+)>")
_SERVICES = "gh[opsu]_|github_pat_|glpat-|pypi-|sk-|AKIA"
_TOKEN = rf"\b(?:hf_[A-Za-z0-9]{{16,}}|(?:{_SERVICES})(?=[\w-]*\d)[\w-]{{16,}})"
# Looking for these first makes the search of a checkpoint much faster.
_TOKEN_START = f"hf_|{_SERVICES}"
_GIVEN = r"(?i)(?<![\w$.-])(?P<name>-[\w.-]*(?:{0})(?= )|[\w.-]*(?:{0})(?==))[= ]['\"]?(?P<value>{1})"
_IN_A_COMMAND = (
    _GIVEN.format("passw(?:or)?d|passphrase|secret", r"[^\s'\"$-][^\s'\"]*"),
    # Options such as --pad-token and --sort-key take short words, which are no secrets.
    _GIVEN.format("token|(?:api|access|secret|wandb)[_-]?key", r"\w[\w.+/=-]{11,}"),
    r"(?P<name>)://[^\s/:@]*:(?P<value>[^\s/@]+)@",
    rf"(?P<name>)(?P<value>{_TOKEN})",
)
_LOOKS_RANDOM = re.compile(r"(?=(?:.*?[A-Za-z]\d){2})[\w+=-]*?[A-Za-z\d]{16}[\w+=-]*")
# A shorter value may be part of an innocent word.
_SHORTEST_ANYWHERE = 8
# A secret of up to this length is found where it lies across two chunks of a file.
_LONGEST = 8192


@dataclass(frozen=True)
class Secrets:
    names: dict[str, str]
    """This has the name of each secret, by its value."""

    def masked(self, data: Any) -> Any:
        """Return a text, or JSON-like data, with a placeholder for each secret."""
        if isinstance(data, dict):
            return {key: self.masked(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.masked(each) for each in data]
        if not (isinstance(data, str) and self.names):
            return data
        values = sorted(self.names, key=len, reverse=True)
        patterns = (re.escape(v) if len(v) >= _SHORTEST_ANYWHERE else rf"(?<!\w){re.escape(v)}(?!\w)" for v in values)
        return re.sub("|".join(patterns), lambda found: f"<secret {self.names[found[0]]}>", data)

    def may_be_in(self, name: str, chunks: Iterable[bytes]) -> bool:
        """Return whether a file has a private name, one of these secrets, or a token of a well-known service."""
        if is_private(name):
            return True
        values, text = [os.fsencode(value) for value in self.names if len(value) >= _SHORTEST_ANYWHERE], b""
        for chunk in chunks:
            text = text[-_LONGEST:] + chunk
            has_a_token = re.search(_TOKEN_START.encode(), text) and re.search(_TOKEN.encode(), text)
            if has_a_token or any(value in text for value in values):
                return True
        return False


def is_private(name: str) -> bool:
    """Return whether a file is one of those that people keep their secrets in."""
    return Path(name).name in (".env", ".netrc") or Path(name).stem in ("secrets", "credentials")


def find_secrets(env: Mapping[str, str], words: Sequence[str]) -> Secrets:
    """Return the secrets among the variables that were set on purpose, the shell's own, and a command's words."""
    shells = {name: value for name, value in os.environ.items() if len(value) >= _SHORTEST_ANYWHERE}
    of_variables = {value: name for name, value in (*shells.items(), *env.items()) if _is_secret(name, value)}
    of_variables |= {value: name for name, value in env.items() if _LOOKS_RANDOM.fullmatch(value)}
    return Secrets(dict(_in_a_command(" ".join(words))) | of_variables)


def secrets_named_in(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def unmasked(text: str, environ: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: environ[found[1]], text)


def _is_secret(name: str, value: str) -> bool:
    is_a_path = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (such as PWD or SSH_AUTH_SOCK)
    is_a_count = "TOKEN" in name.upper() and value.isdecimal() and len(value) < _SHORTEST_ANYWHERE
    return may_be_secret(name, value) and not (is_a_path or is_a_count or name == "PWD")


def _in_a_command(text: str) -> Iterator[tuple[str, str]]:
    """Yield each secret with a variable's name for it, which is made from its option's."""
    found = {each["value"]: each["name"] for p in reversed(_IN_A_COMMAND) for each in re.finditer(p, text)}
    taken: list[str] = []
    for value, option in found.items():
        name = re.sub(r"\W", "_", option).strip("_").upper() or "SECRET"
        taken.append(name)
        yield value, name if taken.count(name) == 1 else f"{name}_{taken.count(name)}"
