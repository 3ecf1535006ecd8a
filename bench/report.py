"""The file that a user sends with a bug report. It says what is needed to find a fault, and nothing about the user."""

from __future__ import annotations

import getpass
import os
import platform
import re
import socket
import sys
from contextlib import suppress
from typing import Any

from . import facts

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)KEY", re.IGNORECASE)
_LOGIN_IN_AN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@")
_SHORTEST_SECRET = 4


def make(diagnosis: dict[str, Any]) -> dict[str, Any]:
    """Return the report for what the doctor and the self-test found."""
    found, manifest = diagnosis["facts"], facts.manifest()
    versions = {
        **{key: manifest.get(key) for key in ("torchkiln", "flavor", "variant", "source")},
        "python": platform.python_version(),
        "torch": found.get("torch"),
        "driver": found["nvidia"]["driver"] or found["amd"]["driver"],
        "kernel": platform.release(),
    }
    report = {"format": 1, "versions": versions, "devices": found.get("devices", []), **diagnosis}
    return dict(anonymous(report, set(found["environment"]["packages"])))


def anonymous(value: Any, packages: set[str]) -> Any:
    """Return JSON data with the user's name, host, folders and secrets replaced in every text."""
    replacements = _replacements(packages)

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: scrub(each) for key, each in item.items()}
        if isinstance(item, (list, tuple)):
            return [scrub(each) for each in item]
        for pattern, word in replacements if isinstance(item, str) else ():
            item = pattern.sub(word, item)
        return item

    return scrub(value)


def _replacements(packages: set[str]) -> list[tuple[re.Pattern[str], str]]:
    secrets = [text for name, text in os.environ.items() if _SECRET_NAME.search(name) and len(text) >= _SHORTEST_SECRET]
    folders = {sys.base_prefix: "/python", sys.prefix: "/env", os.getcwd(): "/project", os.path.expanduser("~"): "~"}  # noqa: PTH109, PTH111
    folders.update({os.path.realpath(folder): word for folder, word in folders.items()})
    users = {os.environ.get("USER", ""), os.environ.get("LOGNAME", ""), os.environ.get("SLURM_JOB_USER", "")}
    with suppress(KeyError, OSError):  # a container may not know the user
        users.add(getpass.getuser())
    host = socket.gethostname()
    names = {**dict.fromkeys((host, host.partition(".")[0]), "HOST"), **dict.fromkeys(users, "USER")}
    return [
        (_LOGIN_IN_AN_ADDRESS, ""),
        *((re.compile(re.escape(text)), "SECRET") for text in sorted(secrets, key=len, reverse=True)),
        *(
            (re.compile(rf"(?<![\w/.]){re.escape(folder)}(?![\w.-])"), folders[folder])
            for folder in sorted(folders, key=len, reverse=True)
            if folder not in ("/", "/usr", "/tmp", "/opt/env")
        ),
        # A user who is called like a package is hidden only in paths, where that name cannot mean the package.
        *(
            (
                re.compile(rf"(?<={'/' if name in packages else '(?<![A-Za-z0-9])'}){re.escape(name)}(?![A-Za-z0-9])"),
                word,
            )
            for name, word in names.items()
            if name
        ),
    ]
