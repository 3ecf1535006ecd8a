"""Settings: the environment wins over torchkiln.toml, which wins over the defaults. Flags win over all."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import Any

from torchkiln.catalog.platforms import PLATFORMS
from torchkiln.project.request import parse_assignments
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import Origin, line_of, parse_toml, read_text

FILE_NAME = "torchkiln.toml"
BIND_FLAG, DATA_FLAG = "--bind", "--data"
SOURCES = ("auto", "pytorch", "pypi", "conda-forge")
COMPRESSIONS = ("gzip", "zstd")
GLIBCS = ("2.17", "2.28", *(f"2.{minor}" for minor in range(31, 40)))
"""uv can solve for these. The last is that of the built-in base."""


@dataclass(frozen=True)
class Entry:
    """One entry of a list, with the place where it was written."""

    text: str
    origin: Origin


@dataclass(frozen=True)
class Settings:
    cache: Path
    envs_dir: Path
    out_dir: Path
    results_dir: Path
    logs_dir: Path
    runs_dir: Path
    models_dir: Path
    flavor: str = ""
    platform: str = ""
    source: str = "auto"
    torch_index: str = "https://download.pytorch.org/whl"
    pyg_wheels: str = "https://data.pyg.org/whl"
    github_wheels: str = "https://github.com"
    """Either of these is empty if that server of prebuilt extensions is turned off."""
    infer: bool = True
    glibc: str = "2.28"
    compress: str = "gzip"
    compiler: bool = True
    nvcc: bool = False
    without_kernels: tuple[str, ...] = ()
    runtime: str = ""
    jobs: int = 0
    site: str = ""
    image: str = ""
    base: str = ""
    project_version: str = ""
    allow_pypi: tuple[Entry, ...] = ()
    binds: tuple[Entry, ...] = ()
    reads: tuple[Entry, ...] = ()
    writes: tuple[Entry, ...] = ()
    data: tuple[Entry, ...] = ()
    conda: tuple[Entry, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    build_env: Mapping[str, str] = field(default_factory=dict)
    sites: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """These are the user's profiles as they wrote them; sites.py checks them."""


def load_settings(root: Path, environ: Mapping[str, str]) -> Settings:
    cache_home = Path(environ.get("XDG_CACHE_HOME") or "~/.cache")
    values: dict[str, Any] = {
        "cache": cache_home / "torchkiln",
        "envs_dir": Path("envs"),
        "out_dir": Path("out"),
        "results_dir": Path("results"),
        "logs_dir": Path("logs"),
        "runs_dir": Path(".runs"),
    }
    given, structured = _parse(read_text(root / FILE_NAME, FILE_NAME) if (root / FILE_NAME).exists() else "")
    values |= structured
    for key in _PARSERS:
        variable = f"TORCHKILN_{key.upper()}"
        if environ.get(variable):
            given[key] = (environ[variable], variable)
    for key, (value, where) in given.items():
        try:
            in_file = where.startswith(FILE_NAME) and _PARSERS[key] is _path
            values[key] = _PARSERS[key]((_expanded(value, environ) if in_file else value).strip())
        except ValueError as error:
            raise InputError(f"{value!r} is not a valid {key} ({where})", str(error)) from error
    # Hugging Face's own default, so that the models which the user has already stay in sight.
    models = (values["cache"] if "cache" in given else cache_home) / "huggingface"
    values.setdefault("models_dir", Path(values.get("env", {}).get("HF_HOME") or environ.get("HF_HOME") or models))
    values |= {key: root / value.expanduser() for key, value in values.items() if isinstance(value, Path)}
    return Settings(**values)


def with_container_flags(settings: Settings, bind: Sequence[str] = (), env: Sequence[str] = ()) -> Settings:
    """Return the settings with the values of --bind and --env added."""
    try:
        variables = parse_variables(parse_assignments("--env", env))
    except ValueError as error:
        raise InputError("--env is not written as it should be", str(error)) from error
    binds = (Entry(text, Origin(BIND_FLAG)) for text in bind)
    return replace(settings, binds=(*settings.binds, *binds), env={**settings.env, **variables})


def with_data_flags(settings: Settings, data: Sequence[str]) -> Settings:
    return replace(settings, data=(*settings.data, *(Entry(text, Origin(DATA_FLAG)) for text in data)))


def conda_setting(text: str) -> tuple[Entry, ...]:
    """Return the setting `conda` as a torchkiln.toml with this text would give it."""
    entries: tuple[Entry, ...] = _parse(text)[1].get("conda", ())
    return entries


def glibc_setting_for(version: str) -> str:
    """Return the newest value of the `glibc` setting that a system with this glibc can run."""
    return max((each for each in GLIBCS if int(each[2:]) <= int(version.split(".")[1])), default=GLIBCS[0])


def _parse(text: str) -> tuple[dict[str, tuple[str, str]], dict[str, Any]]:
    """Return each key's value as text, with its place, and the values that are tables or lists."""
    given: dict[str, tuple[str, str]] = {}
    structured: dict[str, Any] = {}
    for written, value in parse_toml(text, FILE_NAME).items():
        origin = Origin(FILE_NAME, line_of(text, rf"^[ \t\[\"']*{re.escape(written)}\b"))
        where = str(origin)
        key = written.strip().lower().replace("-", "_")
        if key in _LISTS:
            structured[key] = _entries(key, value, text, origin)
            continue
        if key in _STRUCTURED:
            try:
                structured[key] = _STRUCTURED[key](value)
            except ValueError as error:
                raise InputError(f"{key} is not written as it should be ({where})", str(error)) from error
            continue
        if key not in _PARSERS:
            raise InputError(f"unknown setting {written!r} ({where})", suggest(key, [*_PARSERS, *_STRUCTURED, *_LISTS]))
        if key in given:
            raise InputError(f"{key} is set twice ({given[key][1]} and {where})", "keep one of them")
        if isinstance(value, list) and key == "flavor":
            value = ",".join(map(str, value))
        if isinstance(value, list | dict):
            profile = "; a profile goes under [sites.NAME]" if key == "site" else ""
            raise InputError(f"{key} takes a single value ({where})", f'write {key} = "..."{profile}')
        given[key] = (str(value), where)
    return given, structured


def _entries(key: str, value: object, text: str, origin: Origin) -> tuple[Entry, ...]:
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list) and all(isinstance(item, str) and item.strip() for item in items)):
        raise InputError(f"{key} takes a list of texts ({origin})", f"write {key} = {_LISTS[key]}")
    lines = [line_of(text, f"^[^#\n]*[\"']{re.escape(item)}[\"']") or origin.line for item in items]
    return tuple(Entry(item, Origin(FILE_NAME, line)) for item, line in zip(items, lines, strict=True))


def _expanded(value: str, environ: Mapping[str, str]) -> str:
    """Fill in a path's variables, since no shell has seen the file and clusters name folders such as $SCRATCH."""
    if unset := [name for name in re.findall(r"\$\{?([A-Za-z_]\w*)", value) if not environ.get(name)]:
        raise ValueError(f"export {unset[0]}, or write the path out")
    return Template(value).safe_substitute(environ)


def _path(value: str) -> Path:
    if not value:
        raise ValueError("name a folder")
    try:
        return Path(value).expanduser()
    except RuntimeError as error:
        raise ValueError("that home folder does not exist") from error


def _choice(choices: tuple[str, ...]) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(suggest(value, choices))
        return value.lower()

    return parse


def _matching(pattern: str, advice: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value.rstrip("/")

    return parse


def _boolean(value: str) -> bool:
    for meaning, words in ((True, ("true", "yes", "on", "1")), (False, ("false", "no", "off", "0"))):
        if value.lower() in words:
            return meaning
    raise ValueError("write true or false")


def _server(value: str) -> str:
    if value.lower() in ("off", "false", "no", "0", ""):
        return ""
    return _matching(r"https?://\S+", 'write an address with its https://, or "off"')(value)


def _count(value: str) -> int:
    return int(_matching("[0-9]+", "write a whole number")(value))


def _sites(value: object) -> object:
    if not (isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())):
        raise ValueError("it takes one table for each site; start each with [sites.NAME]")
    return value


def parse_variables(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError('it is a table, with a line NAME = "value" for each variable')
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r} cannot be a variable's name; use letters, digits and underscores")
        if not isinstance(value, str | int) or isinstance(value, bool) or "\0" in str(value):
            raise ValueError(f'write the value of {name} in quotes, as the program is to see it: {name} = "..."')
    return {name: str(value) for name, value in table.items()}


# Lists and tables have no variable, since their values are not plain text.
_LISTS = {
    "binds": '["/data", "/far/away:/far"]',
    "conda": '["ffmpeg"]',
    "allow_pypi": '["numpy"]',
    "reads": '["data"]',
    "writes": '["checkpoints"]',
    "data": '["birds.sqfs:/data/birds"]',
}
_STRUCTURED: dict[str, Callable[[object], object]] = {
    "sites": _sites,
    "env": parse_variables,
    "build_env": parse_variables,
}
_PARSERS: dict[str, Callable[[str], object]] = {
    "cache": _path,
    "project_version": _matching(
        r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z\d.]+)?", "write it as in 1.2.0"
    ),
    "envs_dir": _path,
    "out_dir": _path,
    "results_dir": _path,
    "logs_dir": _path,
    "runs_dir": _path,
    "models_dir": _path,
    "site": str,
    "image": str,
    "base": str,
    "flavor": str,
    "platform": _choice(tuple(platform.name for platform in PLATFORMS)),
    "source": _choice(SOURCES),
    "torch_index": _matching(r"(https?|file)://\S+", "write the address before /cu121/, with its https://"),
    "pyg_wheels": _server,
    "github_wheels": _server,
    "infer": _boolean,
    "glibc": _matching("|".join(map(re.escape, GLIBCS)), "write 2.17, 2.28 or one of 2.31 to 2.39"),
    "compress": _choice(COMPRESSIONS),
    "compiler": _boolean,
    "nvcc": _boolean,
    "without_kernels": lambda names: tuple(re.findall(r"[^\s,]+", names)),
    "runtime": str,
    "jobs": _count,
}
