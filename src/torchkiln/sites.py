"""Site profiles: the shipped ones, the user's changes to them, and which one this machine is."""

import os
import re
import shutil
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from torchkiln import process
from torchkiln.durations import parse_duration
from torchkiln.errors import InputError, suggest
from torchkiln.project import Project
from torchkiln.settings import FILE_NAME
from torchkiln.text import Origin, line_of, read_text


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error


Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]
Seconds = Annotated[int, BeforeValidator(lambda value: parse_duration(str(value)))]
Amount = Annotated[int, Field(ge=0)]
Gpus = dict[Line, Annotated[str, Field(pattern=r"^(sm_\d+|gfx\w+|)$")]]
"""This maps each type, as Slurm names it, to its architecture where that is known."""


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class Share(_Strict):
    """What one GPU's charge covers."""

    cores: int = Field(gt=0)
    gb: float = Field(gt=0)


class Partition(_Strict):
    """A limit of 0 is none that we know of."""

    gpus: Gpus | None = None
    gpus_per_node: Amount = 0
    whole_nodes: bool = False
    max_gpus: Amount = 0
    max_nodes: Amount = 0
    max_time: Seconds = 0
    node_rate: float = 0
    gpu_rate: float = 0
    share: Share | None = None


class Site(_Strict):
    name: str
    title: Line
    hosts: Annotated[str, AfterValidator(_pattern)] = ""
    runtime: Literal["auto", "apptainer", "singularity", "env"] = "auto"
    runtime_options: tuple[Line, ...] = ()
    gpu_flag: bool = True
    zstd: bool = False
    modules: tuple[Line, ...] = ()
    binds: tuple[Line, ...] = ()
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Line] = Field(default_factory=dict)
    local_dir: Line = "/tmp"
    heavy_work_on_login: bool = True
    interactive_command: Line = ""
    account: Line = ""
    account_form: Line = ""
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    rejects: tuple[Line, ...] = ()
    cores_per_gpu: Amount = 0
    gpus: Gpus | None = None
    gpu_aliases: dict[Line, Line] = Field(default_factory=dict)
    """This maps other names of a GPU type to Slurm's."""
    driver: Annotated[str, Field(pattern=r"^(\d+(\.\d+)*)?$")] = ""
    unit: Line = "SU"
    minimum_charge: Seconds = 0
    partition: Line = ""
    interactive_partition: Line = ""
    cpu_partition: Line = ""
    partitions: dict[Line, Partition] = Field(default_factory=dict)

    def limits(self, partition: str) -> Partition:
        return self.partitions.get(partition) or Partition()

    def gpus_in(self, partition: str) -> dict[str, str] | None:
        """Return a partition's GPU types, or None where the profile does not say."""
        own = self.limits(partition).gpus
        return self.gpus if own is None else own


def find_site(project: Project, name: str = "") -> Site:
    """Return the site named here or in the settings, else the one that matches this host, else `generic`."""
    sites = load_sites(project)
    name = (name or project.settings.site).strip().lower()
    if name and name not in sites:
        raise InputError(f"unknown site {name!r}", f"{suggest(name, sites)}; `torchkiln init` drafts your own")
    if name:
        return sites[name]
    names = " ".join(_host_names())
    for site in reversed(sites.values()):  # the user's own come last, and win
        if site.hosts and any(re.search(site.hosts, each, re.IGNORECASE) for each in names.split()):
            project.reporter.note(
                f"site: {site.name}, going by the name of the host or its cluster; --site chooses another"
            )
            return site
    return sites["generic"]


def load_sites(project: Project) -> dict[str, Site]:
    tables = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    for name, table in project.settings.sites.items():
        tables[name.lower()] = _merged(tables.get(name.lower(), {"title": name}), table)
    sites = {}
    for name, table in tables.items():
        try:
            sites[name] = Site.model_validate({**table, "name": name})
        except ValidationError as error:
            raise _bad_profile(project, name, error) from error
    return sites


def _merged(shipped: dict[str, Any], own: dict[str, Any], *, names: bool = False) -> dict[str, Any]:
    """Tables are joined key by key, except `gpus`, from which a type could otherwise never be dropped."""
    joined = dict(shipped)
    for written, value in own.items():
        key = written if names else written.strip().lower().replace("-", "_")
        if isinstance(value, dict) and (names or key != "gpus"):
            before = shipped.get(key)
            value = _merged(
                before if isinstance(before, dict) else {},
                value,
                names=key in ("partitions", "env", "gpu_aliases") and not names,
            )
        joined[key] = value
    return joined


def _bad_profile(project: Project, name: str, error: ValidationError) -> InputError:
    first = error.errors()[0]
    keys = [part for part in first["loc"] if isinstance(part, str) and part != "[key]"]
    # Each key is looked for after the one that leads to it.
    path = r"(?s:.*?)".join(re.escape(key).replace("_", "[_-]") + r"\b" for key in (name, *keys))
    text = read_text(project.root / FILE_NAME, FILE_NAME)
    found = re.search(path, text, re.IGNORECASE)
    where = Origin(FILE_NAME, text.count("\n", 0, found.end()) + 1 if found else line_of(text, re.escape(name)))
    label = ".".join(("sites", name, *keys))
    if first["type"] == "extra_forbidden":
        kind: type[BaseModel] = Site if len(keys) == 1 else Partition if len(keys) == 3 else Share
        return InputError(f"unknown setting {label} ({where})", suggest(keys[-1], kind.model_fields))
    advice = first["msg"].removeprefix("Value error, ").replace("tuple", "list")
    return InputError(f"{first['input']!r} is not a valid {label} ({where})", advice[0].lower() + advice[1:])


def _host_names() -> list[str]:
    host, cluster = socket.gethostname(), os.environ.get("SLURM_CLUSTER_NAME", "")
    # Only jobs have that variable, and a login node's own name may say nothing.
    if not cluster and shutil.which("scontrol") and shutil.which("timeout"):
        shown = process.capture(["timeout", "3", "scontrol", "show", "config"]).stdout
        cluster = " ".join(re.findall(r"(?m)^ClusterName *= *(\S+)", shown))
    # A lookup can take seconds on a laptop, and is of use only on a cluster.
    return [host, cluster, socket.getfqdn()] if shutil.which("sbatch") else [host, cluster]
