"""Site profiles: the shipped ones, the user's changes to them, and which one this machine is."""

import os
import re
import shutil
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from torchkiln.catalog.platforms import Platform, find_platform, own_platform
from torchkiln.project.model import Project
from torchkiln.project.settings import FILE_NAME
from torchkiln.system import process
from torchkiln.system.durations import parse_duration
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import Origin, line_of, read_text


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error


Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]
Seconds = Annotated[int, BeforeValidator(lambda value: parse_duration(str(value)))]
Amount = Annotated[int, Field(ge=0)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Pattern = Annotated[str, AfterValidator(_pattern)]
Gpus = dict[Line, Annotated[str, Field(pattern=r"^(sm_\d+|gfx\w+|)$")]]
"""This maps each type, as Slurm names it, to its architecture where that is known."""

_TABLES_OF_NAMES = ("partitions", "qos", "env", "variables", "sbatch", "gpu_aliases", "gpu_constraints")
_FORMATS = {"enroot": "sqsh", "pyxis": "sqsh", "podman": "oci", "podman-hpc": "oci", "env": "env"}
# With no internet, these libraries would wait for it for minutes, on GPUs that are paid for.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}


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
    cores_per_gpu: Amount = 0
    qos: Line = ""
    constraint: Line = ""


class Network(_Strict):
    """What a job on several nodes needs besides, to reach the fast network."""

    modules: tuple[Line, ...] = ()
    binds: tuple[Line, ...] = ()
    libraries: tuple[Line, ...] = ()
    runtime_options: tuple[Line, ...] = ()
    env: dict[Variable, Line] = Field(default_factory=dict)


class Site(_Strict):
    name: str
    title: Line
    source: Line = ""
    """This says where a shipped profile's facts came from."""
    hosts: Pattern = ""
    variables: dict[Variable, Pattern] = Field(default_factory=dict)
    """The site is also known by any of these variables, if its whole value matches."""
    paths: tuple[Line, ...] = ()
    """The site is also known by any of these files or folders."""
    platform: Literal["linux-x86_64", "linux-aarch64", ""] = ""
    runtime: Literal["auto", "apptainer", "singularity", "enroot", "pyxis", "podman", "podman-hpc", "env"] = "auto"
    runtime_options: tuple[Line, ...] = ()
    gpu_flag: bool = True
    zstd: bool = False
    modules: tuple[Line, ...] = ()
    binds: tuple[Line, ...] = ()
    libraries: tuple[Line, ...] = ()
    env: dict[Variable, Line] = Field(default_factory=dict)
    network: Network = Network()
    master_suffix: Annotated[str, Field(pattern=r"^[\w.-]*$")] = ""
    mpi: Annotated[str, Field(pattern=r"^\w*$")] = ""
    offline: bool = False
    image_dir: Line = ""
    """The site's runtime starts only the images in this folder."""
    image_command: Line = ""
    """This command, with an image's path after it, copies the image there."""
    local_dir: Line = "/tmp"
    heavy_work_on_login: bool = True
    interactive_command: Line = ""
    account: Line = ""
    account_form: Line = ""
    gpu_request: Literal["gres", "gpus-per-node", "gpus", "none"] = "gres"
    gpu_type_in_request: Literal["optional", "always", "never"] = "optional"
    gpu_constraints: dict[Line, Line] = Field(default_factory=dict)
    """This maps a GPU type to the feature that selects it."""
    sbatch: dict[Annotated[str, Field(pattern=r"^--[a-z][a-z-]+$")], Line] = Field(default_factory=dict)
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
    cpu_constraint: Line = ""
    interactive_qos: Line = ""
    qos: dict[Line, Partition] = Field(default_factory=dict)
    """What a quality of service sets takes the place of the partition's own value."""

    @property
    def format(self) -> str:
        """Return the format that `build` makes for the site's runtime."""
        return _FORMATS.get(self.runtime, "sif")

    def limits(self, partition: str, qos: str = "") -> Partition:
        own, over = self.partitions.get(partition) or Partition(), self.qos.get(qos) or Partition()
        return own.model_copy(update={key: getattr(over, key) for key in over.model_fields_set})

    def partition_for(self, gpu_type: str, preferred: str = "") -> str:
        """Return the usual partition, unless only another one has this type of GPU."""
        names = (preferred or self.partition, *self.partitions)
        return next((name for name in names if gpu_type and gpu_type in (self.gpus_in(name) or {})), names[0])

    def for_a_job(self, nodes: int) -> "Site":
        """Return the profile as it holds on the compute nodes."""
        network = self.network if nodes > 1 else Network()
        lists = ("modules", "binds", "libraries", "runtime_options")
        longer = {key: getattr(self, key) + getattr(network, key) for key in lists}
        return self.model_copy(update={**longer, "env": (_OFFLINE if self.offline else {}) | network.env | self.env})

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
    names = " ".join(_host_names()).split()
    for site in reversed(sites.values()):  # the user's own come last, and win
        if sign := _sign_of(site, names):
            project.reporter.note(f"site: {site.name}, going by {sign}; --site chooses another")
            return site
    return sites["generic"]


def target_platform(project: Project, site: Site, given: str = "") -> Platform:
    """Return the platform to lock and build for: the flag's or the setting's, else the site's, else this host's."""
    return find_platform(given or project.settings.platform or site.platform or own_platform().name)


def _sign_of(site: Site, host_names: list[str]) -> str:
    """Return what shows that this machine belongs to the site, or nothing."""
    if site.hosts and any(re.search(site.hosts, name, re.IGNORECASE) for name in host_names):
        return "the name of the host or its cluster"
    for name, pattern in site.variables.items():
        if name in os.environ and re.fullmatch(pattern, os.environ[name], re.IGNORECASE):
            return f"${name}"
    return next(filter(os.path.exists, site.paths), "")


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
    """Join two profiles key by key. `gpus` is replaced whole, since a type could otherwise never be dropped."""
    joined = dict(shipped)
    for written, value in own.items():
        key = written if names else written.strip().lower().replace("-", "_")
        if isinstance(value, dict) and (names or key != "gpus"):
            before = shipped.get(key)
            value = _merged(
                before if isinstance(before, dict) else {},
                value,
                names=key in _TABLES_OF_NAMES and not names,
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
        kind = (Site, Network, Partition, Share)[min(len(keys), 4) - 1]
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
