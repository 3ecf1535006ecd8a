"""Keeping credentials out of whatever is stored or shown."""

import os
import re
from urllib.parse import unquote, urlsplit

from torchkiln.errors import InputError

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_USER_INFO = re.compile(r"(https?://)([^/\s]+)@")
_CONDA_TOKEN = re.compile(r"(https?://[^/\s]+)/t/[^/\s$]+")
_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s#)\"'`]+")
_SECRET_QUERY = re.compile(r"[?&]([\w-]*(?:token|secret|key|password|sig|signature|auth))=(?!\$\{)", re.IGNORECASE)


def redact(text: str) -> str:
    """Return text for the screen, with the secret parts of every address in it masked."""
    return _QUERY.sub(r"\1?***", _CONDA_TOKEN.sub(r"\1/t/***", _USER_INFO.sub(r"\1***@", text)))


def strip_credentials(url: str) -> str:
    """Return an address for a lock: `${NAME}` placeholders stay, literal credentials go."""
    url = _USER_INFO.sub(lambda found: found[0] if found[2].endswith("}") else found[1], url)
    return _CONDA_TOKEN.sub(r"\1", url)


def refuse_secret_query(url: str, where: object) -> None:
    """A lock cannot leave out part of a query, as it does a login."""
    if found := _SECRET_QUERY.search(url):
        message = f"{redact(url)} has a secret in its query, which would be written into the lock ({where})"
        raise InputError(message, f"write {found[1]}=${{TOKEN}} there, and export TOKEN")


def expand(url: str) -> str:
    """Fill in `${NAME}` placeholders, as pip and conda do."""
    for name in _VARIABLE.findall(url):
        if name not in os.environ:
            raise InputError(f"{redact(url)} needs the variable {name}, which is not set", f"export {name}=...")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], url)


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path).rpartition("/")[2]
