"""Holding `build` to a site, before the long work starts."""

import os
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import Version

from torchkiln.cli.command import program_name
from torchkiln.cluster import compatibility
from torchkiln.cluster.allocation import ResourceRequest, allocate, as_arguments
from torchkiln.cluster.compatibility import Placement, Problem
from torchkiln.flavors import Flavor
from torchkiln.lock.model import Lock
from torchkiln.project import Project
from torchkiln.sites import find_site

_BUILD_JOB = ResourceRequest(seconds=1800)


def find_placement(project: Project, site: str, gpu_type: str) -> Placement:
    profile = find_site(project, site)
    return Placement(profile, profile.partition, gpu_type)


@dataclass(frozen=True)
class SiteCheck:
    project: Project
    place: Placement
    binding: bool
    """Whether the user named the site. One that was only detected need not be where the image will run."""
    enabled: bool

    def before_locking(self, flavor: Flavor, kind: str, compress: str) -> None:
        formats = compatibility.format_problems(self.place.site, kind, compress) if kind != "docker" else ()
        self._raise([*compatibility.flavor_problems(self.place, flavor), *formats])

    def of_lock(self, lock: Lock) -> None:
        release = Version(Version(lock.record.torch["torch"]).base_version)
        self._raise(compatibility.torch_problems(self.place, lock.variant, release))

    def warn_of_login_node(self) -> None:
        site = self.place.site
        if site.heavy_work_on_login or "SLURM_JOB_ID" in os.environ:
            return
        job = allocate(site, _BUILD_JOB, wants_gpu=False, interactive=True)
        partition = site.cpu_partition or site.interactive_partition or site.partition
        options = dict(job.options) | ({"--partition": partition} if partition else {})
        if site.gpu_request != "none" and not {"--mem", "--cpus-per-task"} & set(site.rejects):
            options |= {"--cpus-per-task": "4", "--mem": "8G"}
        again = shlex.join([program_name(), *sys.argv[sys.argv.index("build") if "build" in sys.argv else 1 :]])
        steps = " && ".join([*(f"module load {shlex.quote(name)}" for name in site.modules), again])
        words = ["sbatch", *as_arguments(options.items()), "--wrap", steps]
        self.project.reporter.warn(
            f"{site.title} forbids heavy work on login nodes. If this is one, build in a job:\n  {shlex.join(words)}"
        )

    def _raise(self, problems: Iterable[Problem]) -> None:
        if self.enabled and self.binding:
            compatibility.refuse(list(problems))
        elif self.enabled:
            for problem in problems:
                self.project.reporter.note(f"not for this site: {problem.message}; {problem.fix}")
