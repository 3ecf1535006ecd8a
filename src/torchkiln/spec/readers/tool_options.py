"""The options that several formats share: variables, a cutoff date, and the choice between wheels and sources."""

import re
from datetime import date, datetime, timedelta, timezone
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln.net.urls import strip_credentials
from torchkiln.spec.model import Document, ExcludeNewer
from torchkiln.spec.readers.context import Source
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

_SECRET = re.compile(r"(?i)(.*_)?(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|(ACCESS|SECRET)_KEY)")
_AGE = re.compile(r"(?i)(?:PT?)?(\d+) *(h|d|w)[a-z]*")
_HOURS = {"h": 1, "d": 24, "w": 168}


def add_variable(document: Document, name: str, value: str, origin: Origin) -> None:
    """Have the image set a variable. One that looks like a secret is refused, since locks and images are shared."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        document.refuse(f"{name!r} cannot be a variable's name ({origin})", "use letters, digits and underscores")
    elif (_SECRET.fullmatch(name) and len(value) > len("false")) or strip_credentials(value) != value:
        message = f"{name} may be a secret, and the lock and the image would hold it ({origin})"
        document.refuse(message, f"remove the line, and export {name} in your shell; programs get your variables")
    elif "$PIXI_" in value.replace("$$", "").replace("{", ""):
        document.refuse(f"{name} uses a variable that only pixi sets ({origin})", "write the value out")
    else:
        document.variables[name] = value


def read_install_options(document: Document, source: Source, table: dict[str, Any]) -> None:
    """Read the keys that uv's and pixi's tables have in common."""
    for key, chosen in (("no-binary", document.no_binary), ("no-build", document.only_binary)):
        for given, origin in ((table.get(each), source.at_key(each)) for each in (key, f"{key}-package")):
            chosen |= dict.fromkeys([":all:"] if given is True else map(canonicalize_name, given or ()), origin)
    if table.get("no-index"):
        document.without_pypi = source.at_key("no-index")
    if given := table.get("exclude-newer"):
        origin = source.at_key("exclude-newer")
        document.exclude_newer = ExcludeNewer(_limit(str(given), origin), origin)
    origin, general = source.at_key("exclude-newer-package"), document.exclude_newer
    for name, given in table.get("exclude-newer-package", {}).items():
        if given and not (general and _as_date(_limit(str(given), origin)) >= _as_date(general.limit)):
            document.refuse(
                f"{name} cannot have an earlier cutoff date of its own ({origin})", "pin its version instead"
            )


def _as_date(limit: date | timedelta) -> date:
    return date.today() - limit if isinstance(limit, timedelta) else limit


def _limit(text: str, origin: Origin) -> date | timedelta:
    """Return an age, or the last whole day that the limit lets in."""
    if age := _AGE.fullmatch(text):
        return timedelta(hours=int(age[1]) * _HOURS[age[2].lower()])
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError as error:
        raise InputError(f"exclude-newer cannot be {text!r} ({origin})", "write the date as YYYY-MM-DD") from error
    return (moment.astimezone(timezone.utc) - timedelta(days=1, seconds=-1) if moment.tzinfo else moment).date()
