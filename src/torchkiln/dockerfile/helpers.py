"""Choosing the functions of helpers.sh that some steps need, and only the lines of them that they need."""

import re
from collections.abc import Iterable
from pathlib import Path

_HELPERS = {
    found[1]: found[0]
    for found in re.finditer(
        r"^(?:#.*\n)*(\w+)\(\) [{(](?: .*$|\n(?:.*\n)*?[})]$)",
        Path(__file__).with_name("helpers.sh").read_text(encoding="utf-8"),
        re.MULTILINE,
    )
}
# A helper with a plain name is called only at the start of a line.
_CALL = re.compile(r"kiln_\w+|^\w+(?= )", re.MULTILINE)
# A feature is needed if the steps match its pattern.
_FEATURES = {
    "user": r"(?m)^kiln_user=[^\s]",
    "owner": r"(?m)^kiln_user=[^\s]|--chown=",
    "mode": r"--chmod=",
    "unpack": r"--unpack",
    "pattern": r"(?m)^copy .*[*?[]",
    "parking": r'"\$kiln"',
    "no network": r"kiln_no_network",
    "library path": r"LD_LIBRARY_PATH=",
    # These programs give files to other users, and a script may call any of them.
    "one id": r"\b(apt(-get)?|dpkg|(micro)?dnf|yum|rpm|zypper|chown|chgrp|(user|group)(add|mod)|add(user|group)|tar)\b"
    r"|\binstall .*-[og] |\.(ba)?sh\b|\| *(sudo )?(ba)?sh\b|\bmake\b.* install"
    r"|(?:'|&& |; |sh |run \S+ )\.?/(?!bin/)\w",
}


def calls_a_helper(steps: Iterable[str]) -> bool:
    return bool(_called("\n".join(steps)))


def helpers_for(steps: Iterable[str]) -> list[str]:
    """Return the shell functions that these steps call, and those that they call in turn."""
    text = "\n".join(line for step in steps for line in step.split("\n") if not line.startswith("#"))
    features = {feature for feature, pattern in _FEATURES.items() if re.search(pattern, text)}
    used: dict[str, str] = {}
    while new := _called(text) - used.keys():
        used |= {name: _with_features(_HELPERS[name], features) for name in new}
        text = "\n".join(used[name] for name in new)
    return [used[name] for name in _HELPERS if name in used]


def _called(text: str) -> set[str]:
    return set(_CALL.findall(text)) & _HELPERS.keys()


def _with_features(helper: str, features: set[str]) -> str:
    lines = (line.partition(" #: ") for line in helper.split("\n"))
    kept = "\n".join(line for line, tagged, feature in lines if not tagged or feature in features)
    return re.sub(r"\(\n +(.*)\n\)$", r"( \1 )", kept)
