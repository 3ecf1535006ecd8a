"""What a user can ask for. Each field is also a flag of the commands that take the request, and holds its help."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torchkiln.catalog.platforms import Platform, own_platform
from torchkiln.system.errors import InputError, suggest

T = TypeVar("T")


def _flag(help: str, default: T) -> T:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class LockRequest:
    """An option that is left empty means what the existing lock records."""

    flavor: str = _flag(
        "auto (the default), cpu, cu121, rocm and so on; several with commas. `flavors` lists them.", ""
    )
    spec: str = _flag("The file that lists the packages, such as an environment.yml or a requirements.txt.", "")
    extra: Sequence[str] = _flag("An extra of pyproject.toml; may be repeated.", ())
    group: Sequence[str] = _flag("A dependency group of pyproject.toml; may be repeated.", ())
    no_default_groups: bool = _flag("Leave out dev, or uv's default-groups. It is kept until you give --group.", False)
    name: str = _flag("Takes the flavor's place in names and paths.", "")
    platform: str = ""
    source: str = _flag("Where torch comes from: auto, pytorch, pypi or conda-forge.", "")
    upgrade: bool = _flag("Solve afresh, with the newest versions and the best source.", False)
    as_of: str = _flag("The cutoff date: take no release that is newer (YYYY-MM-DD, or today).", "")
    site: str = ""
    gpu_type: str = ""
    upgrade_package: Sequence[str] = _flag("Take the newest of this package, and leave the rest; may be repeated.", ())


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    lock: LockRequest = field(default_factory=LockRequest)
    format: str = _flag("sif, sqsh (enroot), oci (podman), docker, or env (no runtime). The default is the site's.", "")
    base: str = _flag(
        "Build on a registry image, a SIF, an archive or a Dockerfile. The lock records it until you give none.", ""
    )
    build_arg: Sequence[str] = _flag(
        "NAME=VALUE, or a variable's NAME, for an ARG of that Dockerfile; may be repeated.", ()
    )
    gpu_arch: str = _flag("Compile CUDA sources for these GPUs: sm_80,sm_90, 8.0 or a100. It is kept until auto.", "")
    compress: str = _flag("gzip, which every runtime opens, or zstd, which is quicker to decompress.", "")
    locked: bool = _flag("Refuse a stale lock instead of refreshing it.", False)
    offline: bool = _flag("Use only the lock and the cache.", False)
    no_check: bool = _flag("Skip the checks against the site, the doctor and the benchmark.", False)
    include_project: bool = _flag("Copy the project's own code into the image, to archive it or hand it over.", False)


@dataclass(frozen=True, kw_only=True)
class AllocationRequest:
    site: str = ""
    gpus: str = _flag("GPUs on each node. The default is 1, or 0 for a CPU image.", "")
    gpu_type: str = ""
    time: str = _flag("The time limit: 2:00:00, 1-12:00:00, 90m or 2h.", "")
    mem: str = _flag("Memory on each node, as in 32G.", "")
    cpus: str = _flag("Cores on each node.", "")
    account: str = _flag("The Slurm account to charge.", "")
    partition: str = _flag("The partition; the site's profile has a default.", "")
    qos: str = _flag("Slurm's quality of service; the site's profile may have a default.", "")
    constraint: str = _flag("Features that the nodes must have, besides those in the site's profile.", "")
    sbatch: Sequence[str] = _flag("Any other option of Slurm's, as in --sbatch=--exclusive; may be repeated.", ())
    no_check: bool = _flag("Skip the doctor, and the checks for a job that cannot work or would be wasted.", False)


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    reads: Sequence[str] = _flag("Record this file or folder as an input; may be repeated.", ())
    writes: Sequence[str] = _flag("Record what the program writes to this file or folder; may be repeated.", ())


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    image: str = ""
    allocation: AllocationRequest = field(default_factory=AllocationRequest)
    declared: DataRequest = field(default_factory=DataRequest)
    nodes: str = _flag("How many nodes.", "")
    after: Sequence[str] = _flag("Start when this job has succeeded, and never if it fails; may be repeated.", ())
    after_any: Sequence[str] = _flag("Start when this job has ended, however it ends; may be repeated.", ())
    job_name: str = _flag("The name of the job and its log. The default is the image's.", "")
    each: str = _flag("A file with one shell command on each line; they run one per GPU at a time.", "")
    distributed: bool = _flag("Start the command under torchrun, once for each GPU of each node.", False)
    task_per_gpu: bool = _flag("Let Slurm start the command once for each GPU, as Lightning and MPI expect.", False)
    mpi: str = _flag("srun's plugin for MPI, such as pmix, pmi2 or none. An image with mpi4py gets the right one.", "")
    array: str = _flag("Make an array with these tasks: 0-9, 1,4,7, or 0-99%4 for four at a time.", "")
    warn: str = _flag("Send the program SIGUSR1 this many seconds before the time limit.", "")
    requeue: str = _flag("Requeue at most this many times, after SIGUSR1, the time limit or preemption.", "")
    snapshot: bool = _flag("Run the code as it is now, whatever is edited later. This is the default.", False)
    no_snapshot: bool = _flag("Run the code that is there when each run starts, and log its commit.", False)
    monitor: bool = False
    stage: bool = _flag("Copy the files of --data to each node's own disk before the program starts.", False)
    no_watch: bool = _flag("Do not sample the job. `explain` then has only its log to go by.", False)
    stop_if_idle: str = _flag("End the job once it has stalled, or left all its GPUs idle, for this many minutes.", "")


@dataclass(frozen=True, kw_only=True)
class ReplayRequest:
    rtol: str = _flag("Take numbers for the same if they differ by at most this share of the original, as in 1e-5.", "")
    atol: str = _flag("Take numbers for the same if they differ by at most this much. It adds to --rtol.", "")
    ignore: Sequence[str] = _flag("Pass over the files and values that match, as in '*runtime'; may be repeated.", ())
    trust: bool = _flag("Run the program in an archive.", False)
    bind: Sequence[str] = _flag("Also show this folder, read-only, such as an input that was not declared.", ())
    env: Sequence[str] = ()
    submit: bool = _flag("Replay as a job with the recorded resources, and wait for it.", False)
    allocation: AllocationRequest = field(default_factory=AllocationRequest)


@dataclass(frozen=True, kw_only=True)
class DoctorRequest:
    image: str = ""
    python: str = _flag("Use this Python instead of an image.", "")
    device: str = _flag("auto, cpu, cuda, cuda:N, rocm or mps. One that is named must be there.", "auto")
    timeout: str = _flag("Seconds until a process that uses torch counts as hung (300).", "")


@dataclass(frozen=True, kw_only=True)
class DiagnosisRequest(DoctorRequest):
    compile: bool = _flag("Also compile and run a small function with torch.compile, which can take a minute.", False)
    selftest: bool = _flag("Also try what real training needs, from convolutions to collectives.", False)
    report: str = _flag("Run the self-test, and write all results to this file, with nothing about you in it.", "")
    submit: bool = _flag("Do all this on a compute node, as a job.", False)
    allocation: AllocationRequest = field(default_factory=AllocationRequest)


@dataclass(frozen=True, kw_only=True)
class BenchRequest(DoctorRequest):
    gpu_ids: str = _flag("The GPUs to time, counted within the job: 0,1. The default is all.", "")
    threads: str = _flag("CPU threads.", "")
    processes: str = _flag("How many fresh processes to sample in; more give narrower intervals.", "")
    ranks: str = _flag("On the CPU, time an all-reduce between this many processes.", "")
    nodes: str = _flag("Submit a job that times an all-reduce across this many nodes, and names its transport.", "")
    quick: bool = _flag("Sample in one process only.", False)
    output: str = _flag("A file or folder for the result, instead of results/.", "")
    allocation: AllocationRequest = field(default_factory=AllocationRequest)
    step: Sequence[str] = _flag("Also time this function of yours, written as module:function; may be repeated.", ())


def one_of(flag: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        raise InputError(f"{flag} cannot be {value!r}", suggest(value, choices))
    return value.lower()


def checked(flag: str, value: str, pattern: str = ".*", advice: str = "") -> str:
    """Return a flag's value if it is one line and matches the pattern."""
    if not value.isprintable():
        raise InputError(f"{flag} holds a line break or another control character: {value!r}", "write it on one line")
    if not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"{flag} cannot be {value!r}", advice)
    return value


def parse_assignments(flag: str, words: Sequence[str]) -> dict[str, str]:
    for word in words:
        if not word.partition("=")[0] or "=" not in word:
            raise InputError(f"{flag} cannot be {word!r}", "write NAME=VALUE")
    return dict(word.partition("=")[::2] for word in words)


def as_flags(**values: str) -> list[str]:
    """Return the options that were given as flags, to be passed on to another program."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def naming_options(name: str, flavor: str, platform: Platform) -> str:
    """Return the options with which `lock` and `build` arrive at this name, or else at the flavor's own."""
    options = f"--flavor {flavor}" + (f" --name {name}" if name not in ("", platform.suffixed(flavor)) else "")
    return options + (f" --platform {platform.name}" if platform.suffix or platform != own_platform() else "")
