"""Poetry's own tables, translated into standard requirements."""

import re
from typing import Any

from packaging.utils import canonicalize_name

Table = dict[str, Any]


def main(poetry: Table) -> list[str]:
    return _requirements(poetry.get("dependencies", {}))


def extras(poetry: Table) -> dict[str, list[str]]:
    declared = {canonicalize_name(name): value for name, value in poetry.get("dependencies", {}).items()}
    return {
        extra: _requirements({name: declared.get(canonicalize_name(name), "*") for name in names}, optional=True)
        for extra, names in poetry.get("extras", {}).items()
    }


def groups(poetry: Table) -> dict[str, list[str]]:
    tables = {name: group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()}
    if "dev-dependencies" in poetry:
        tables.setdefault("dev", poetry["dev-dependencies"])
    return {name: _requirements(table) for name, table in tables.items()}


def routes(poetry: Table) -> dict[str, str]:
    """Return the name of the index that each package is sent to."""
    entries = poetry.get("dependencies", {}).items()
    return {canonicalize_name(n): e["source"] for n, e in entries if isinstance(e, dict) and "source" in e}


def routed_requirements(poetry: Table) -> dict[str, str]:
    """Return the index's name for every requirement that has one, also in groups and among alternatives."""
    tables = [group.get("dependencies", {}) for group in poetry.get("group", {}).values()]
    return {
        _requirement(name, entry): entry["source"]
        for table in (*tables, poetry.get("dev-dependencies", {}), poetry.get("dependencies", {}))
        for name, given in table.items()
        for entry in (given if isinstance(given, list) else [given])
        if isinstance(entry, dict) and "source" in entry
    }


def is_primary(source: Table) -> bool:
    """Return whether a source takes PyPI's place, as it does unless it has a lower priority."""
    return source.get("priority", "primary") in ("primary", "default") and not source.get("secondary")


def address(entry: Table) -> str:
    """Return the pip address of a git, url or path table. uv's sources have the same keys."""
    if "git" in entry:
        ref = entry.get("rev") or entry.get("tag") or entry.get("branch")
        url = "git+" + entry["git"].removeprefix("git+") + (f"@{ref}" if ref else "")
    elif "path" in entry:
        url = entry["path"] if entry["path"].startswith((".", "/")) else f"./{entry['path']}"
    else:
        url = entry.get("url", "")
    return f"{url}#subdirectory={entry['subdirectory']}" if url and "subdirectory" in entry else str(url)


def ranges(text: str) -> list[str]:
    """Return the alternatives in a Poetry constraint, in PEP 440's form. Standard ranges pass unchanged."""
    alternatives = (re.findall(r"([<>=!~^]*)\s*([^\s,<>=!~^]+)", each) for each in re.split(r"\|+", text))
    return [",".join(filter(None, (_clause(*clause) for clause in each))) for each in alternatives]


def _clause(operator: str, version: str) -> str:
    if version == "*":
        return ""
    numbers = [int(part) for part in re.findall(r"(?:^|\.)([0-9]+)", version.partition("+")[0])][:3]
    if operator in ("^", "~") and numbers:
        fixed = 1 if operator == "~" else next((i for i, number in enumerate(numbers) if number), 2)
        ceiling = numbers[: fixed + 1]
        ceiling[-1] += 1
        return f">={version.partition('+')[0]},<{'.'.join(map(str, ceiling))}"
    return ("==" if operator in ("", "=") else operator) + version


def _requirements(table: Table, *, optional: bool = False) -> list[str]:
    lines = []
    for name, given in table.items():
        for entry in given if isinstance(given, list) else [given]:
            details = {"version": entry} if isinstance(entry, str) else entry
            if name != "python" and (optional or not details.get("optional")):
                lines.append(_requirement(name, details))
    return lines


def _requirement(name: str, entry: Table) -> str:
    markers = [f"({entry['markers']})"] if "markers" in entry else []
    if "platform" in entry:
        markers.append(f'sys_platform == "{entry["platform"]}"')
    for operator, version in re.findall(r"([<>=!~]+)([^,]+)", ranges(entry.get("python", "*"))[-1]):
        markers.append(f'python{"_full" if version.count(".") > 1 else ""}_version {operator} "{version}"')
    extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
    url = address(entry)
    # A requirement cannot say "or"; the last alternative is the newest by convention.
    where = f" @ {url}" if url else ranges(entry.get("version", "*"))[-1]
    return f"{name}{extras}{where}" + (f" ; {' and '.join(markers)}" if markers else "")
