"""Keeping credentials out of whatever is stored or shown.

An address has three forms. As *written* in a spec, it may hold a login and `${NAME}` placeholders. As *stored* in a
lock, it keeps only the placeholders. As *requested*, it has everything filled in.
"""

import os
import re
from urllib.parse import quote, unquote, urlsplit

from torchkiln.system.errors import InputError

USER_PLACEHOLDER = "${TORCHKILN_USER}"
"""This stands in a lock for a user name that the spec writes out, since that name may itself be the token."""

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The second form is a password with a slash in it, which must not be confused with a port.
_LOGIN = re.compile(r"(https?://)([^/\s]+|[^/\s:@\[]+:(?!\d+/|\$\{\w+\}/)[^\s@]*)@")
_CONDA_TOKEN = re.compile(r"(https?://[^/\s]+)/t/[^/\s$]+")
_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s#)\"'`]+")
_SERVER = re.compile(rf"(?:{_LOGIN.pattern}|https?://)[^/\s]+(?:/t/[^/\s]+)?")
# These are too short to be a token, or are the names that hosts ask for beside one.
_PUBLIC_USER = re.compile(r".{0,3}|user(name)?|(__)?token(__)?|oauth2(accesstoken)?|x-access-token|gitlab-ci-token")
# A query may hold anything, so only these keys, which choose a file, are taken to be harmless.
_PUBLIC_KEYS = "at branch dl download export file format inline job name path raw ref ref_type rev tag v version"

_filled_in: dict[str, str] = {}
"""This has the placeholder for each value that has been put into an address."""


def redact(text: str) -> str:
    """Return text for the screen: its addresses have their placeholders back, and other secrets masked."""
    if _filled_in:
        values = "|".join(map(re.escape, sorted(_filled_in, key=len, reverse=True)))
        value = re.compile(rf"(?<![A-Za-z0-9])(?:{values})(?![A-Za-z0-9])")
        text = re.sub(
            r"\S+", lambda word: value.sub(lambda v: _filled_in[v[0]], word[0]) if "/" in word[0] else word[0], text
        )
    return _QUERY.sub(r"\1?***", _CONDA_TOKEN.sub(r"\1/t/***", _LOGIN.sub(r"\1***@", text)))


def stored_form(url: str) -> str:
    """Return an address for a lock: placeholders stay, and whatever is written out in the login goes."""

    def placeholders_only(found: re.Match[str]) -> str:
        user, colon, password = found[2].rpartition(":")
        if not _VARIABLE.fullmatch(password):
            return found[1]
        keep = _VARIABLE.fullmatch(user) or _PUBLIC_USER.fullmatch(user)
        return f"{found[1]}{user if keep else USER_PLACEHOLDER}{colon}{password}@"

    return _CONDA_TOKEN.sub(r"\1", _LOGIN.sub(placeholders_only, url))


def strip_credentials(url: str) -> str:
    """Return an address without a password or a token that is written out, for hashing and comparing."""
    return _CONDA_TOKEN.sub(r"\1", _LOGIN.sub(lambda found: found[0] if found[2].endswith("}") else found[1], url))


def server_part(url: str) -> str:
    """Return the start of an address, as far as it can hold credentials. One that is not HTTP has none."""
    found = _SERVER.search(url)
    return found[0] if found else ""


def origin_of(url: str) -> tuple[str, str]:
    """Return an address's scheme and server, which is the same whether or not the scheme's own port is written."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


def refuse_secret_query(url: str, where: object) -> None:
    """Refuse an address with a secret in its query, which a lock cannot leave out as it does a login."""
    for pair in filter(None, re.split("[&;]", url.partition("#")[0].partition("?")[2])):
        key, equals, value = pair.partition("=")
        if key.lower() not in _PUBLIC_KEYS.split() and _VARIABLE.sub("", value if equals else key):
            message = f"{redact(url)} has what may be a secret in its query, and a lock would hold it ({where})"
            raise InputError(message, f"write {key + equals if equals else ''}${{TOKEN}} there, and export TOKEN")


def variables_in(url: str) -> list[str]:
    return _VARIABLE.findall(url)


def expand(url: str) -> str:
    """Fill in `${NAME}` placeholders, as pip and conda do."""
    for name in variables_in(url):
        if name not in os.environ:
            raise InputError(f"{redact(url)} needs the variable {name}, which is not set", f"export {name}=...")
        hide_value_of(name)

    def fill(text: str) -> str:
        return _VARIABLE.sub(lambda found: os.environ[found[1]], text)

    return fill(_LOGIN.sub(lambda found: f"{found[1]}{quote(fill(found[2]), safe=':%')}@", url))


def hide_value_of(name: str) -> None:
    """Make `redact` show a variable's name wherever an address has its value, in any of the usual encodings."""
    if value := os.environ.get(name, "").rstrip("/"):
        _filled_in.update(dict.fromkeys((value, unquote(value), quote(value), quote(value, safe="")), f"${{{name}}}"))


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path).rpartition("/")[2]
