"""The user's mirrors, proxy and CA bundle, from conda's, pip's and uv's own settings.

Nothing else in those settings is read, so extra indexes and constraints cannot reach a lock.
"""

import configparser
import os
import re
import ssl
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from rattler import Channel

from torchkiln.net.urls import hide_value_of
from torchkiln.system.errors import InputError
from torchkiln.system.text import parse_toml, read_text

MIRROR_HINT = (
    "name a mirror: TORCHKILN_TORCH_INDEX for PyTorch's index, PIP_INDEX_URL or pip.conf for PyPI, "
    "channel_alias in ~/.condarc for conda-forge; a proxy goes in HTTPS_PROXY"
)
DEFAULT_CONDA_ALIAS = Channel("conda-forge").base_url.rstrip("/").rpartition("/")[0]

_TOOL_PREFIXES = ("CONDA", "_CONDA", "MAMBA", "PIP_", "UV_", "PYTHON", "VIRTUAL_ENV")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@dataclass(frozen=True)
class Mirrors:
    conda_alias: str
    pip_index: str
    ca_bundle: str
    proxy: str

    @property
    def network_variables(self) -> dict[str, str]:
        variables = dict.fromkeys(_CA_VARIABLES, self.ca_bundle) if self.ca_bundle else {}
        if self.proxy:
            variables |= {"https_proxy": self.proxy, "http_proxy": self.proxy}
        return variables

    def tool_environment(self) -> dict[str, str]:
        """Return an environment for solvers and installers: the same network, none of the user's options."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_TOOL_PREFIXES + _CA_VARIABLES)}
        return kept | self.network_variables


def default_pip_index() -> str:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT  # too slow to import for a build that has nothing to do

    return PYPI_SIMPLE_ENDPOINT.rstrip("/")


def find_mirrors(environ: Mapping[str, str]) -> Mirrors:
    home = Path(environ.get("HOME") or Path.home())
    config = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")
    conda = _conda_settings(environ, home, config)
    pip = _pip_settings(environ, home, config)
    proxies = conda.get("proxy_servers")
    proxy = pip.get("proxy") or (proxies.get("https") if isinstance(proxies, dict) else None)
    alias = _first(
        *map(environ.get, ("CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS")),
        conda.get("channel_alias"),
        DEFAULT_CONDA_ALIAS,
    )
    index = _first(
        *map(environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")),
        *_uv_indexes(environ, config),
        pip.get("index-url"),
        default_pip_index(),
    )
    bundles = (
        *map(environ.get, (*_CA_VARIABLES, "PIP_CERT")),
        pip.get("cert"),
        conda.get("ssl_verify"),
        ssl.get_default_verify_paths().openssl_cafile,
    )
    return Mirrors(
        conda_alias=_address(alias),
        pip_index=_address(index),
        ca_bundle=_first(*(path for path in bundles if isinstance(path, str) and Path(path).is_file())),
        proxy="" if environ.get("https_proxy") or environ.get("HTTPS_PROXY") else _first(proxy),
    )


def _first(*values: object) -> str:
    return next((value for value in values if value and isinstance(value, str)), "")


def _address(value: str) -> str:
    for name in re.findall(r"\$\{?(\w+)", value):
        hide_value_of(name)
    value = os.path.expandvars(value.strip())
    return (Path(value).as_uri() if value.startswith("/") else value).rstrip("/")


def _texts(paths: Iterable[Path | str | None]) -> Iterator[tuple[str, str]]:
    for path in paths:
        if path and os.access(path, os.R_OK) and Path(path).is_file():
            yield str(path), read_text(Path(path), str(path))


def _conda_settings(environ: Mapping[str, str], home: Path, config: Path) -> dict[str, Any]:
    paths = (
        *("/etc/conda/.condarc", "/etc/conda/condarc", config / "conda/.condarc", config / "conda/condarc"),
        *(home / ".conda/.condarc", home / ".conda/condarc", home / ".condarc", home / ".mambarc"),
        environ.get("CONDARC"),
    )
    merged: dict[str, Any] = {}
    for label, text in _texts(paths):
        try:
            data = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise InputError(f"broken YAML in {label}", "fix or remove that file", str(error)) from error
        merged |= data if isinstance(data, dict) else {}
    return merged


def _pip_settings(environ: Mapping[str, str], home: Path, config: Path) -> dict[str, str]:
    named = environ.get("PIP_CONFIG_FILE")
    paths = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", home / ".pip/pip.conf", config / "pip/pip.conf", named)
    parser = configparser.RawConfigParser(strict=False)
    for label, text in _texts(() if named == os.devnull else paths):
        try:
            parser.read_string(text, label)
        except configparser.Error as error:
            raise InputError(f"cannot read {label}", "fix or remove that file", str(error)) from error
    sections = [parser[name] for name in ("global", "install") if parser.has_section(name)]
    return {key.replace("_", "-"): value for section in sections for key, value in section.items()}


def _uv_indexes(environ: Mapping[str, str], config: Path) -> Iterator[object]:
    for label, text in _texts((environ.get("UV_CONFIG_FILE"), config / "uv/uv.toml", "/etc/uv/uv.toml")):
        data = parse_toml(text, label)
        yield from (index.get("url") for index in data.get("index", ()) if index.get("default"))
        yield data.get("pip", {}).get("index-url")
        yield data.get("index-url")
