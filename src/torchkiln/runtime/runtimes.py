"""The table of runtimes, and the choice among them. A new runtime is one row here and one function in runtimes.sh."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.oci import OciArchive
from torchkiln.image.outputs.sif import SifImage
from torchkiln.project.model import Project
from torchkiln.project.sites import Site
from torchkiln.runtime import apptainer
from torchkiln.runtime.run_spec import WAYS, RuntimeChoice, Way
from torchkiln.system import process
from torchkiln.system.errors import KilnError


@dataclass(frozen=True)
class Situation:
    """What a runtime's probe may go by."""

    project: Project
    site: Site
    image: Image
    way: Way
    offline: bool = False

    @property
    def named(self) -> str:
        """Return the runtime that the settings or the site's profile ask for, which may be `auto`."""
        return self.project.settings.runtime or self.site.runtime

    def choice(self, name: str, *mode: str, image_format: str, **fields: str) -> RuntimeChoice:
        """Return a choice with the site's options, unless those are meant for the runtime of another format."""
        own = self.site.runtime_options if self.site.format == image_format else ()
        options = (*(option for option in mode if option not in own), *own)
        return RuntimeChoice(name=name, options=options, gpu_flag=self.site.gpu_flag, **fields)


@dataclass(frozen=True)
class Runtime:
    formats: tuple[str, ...]
    function: str
    """This function of runtimes.sh starts the image."""
    probe: Callable[[Situation], RuntimeChoice | None] | None = None
    """This returns how to call the runtime, or None to leave the image to a later row. Without it, nothing is asked."""
    unmountable: str = ""
    """It cannot mount a path that has one of these characters."""
    uses_tags: bool = False


def _pyxis(case: Situation) -> RuntimeChoice | None:
    """Take a job's .sqsh file, unless the site has Apptainer, or this Slurm is seen to lack pyxis."""
    if case.way != "job" or case.named not in ("enroot", "pyxis", "auto"):
        return None
    if case.named == "auto" and _has_slurm() and "--container-image" not in process.capture(["srun", "--help"]).stdout:
        return None
    return case.choice("pyxis", image_format=case.site.format)


def _podman(case: Situation) -> RuntimeChoice | None:
    """Take an OCI archive where podman is asked for, or a job may have it. Its store often fails on a cluster."""
    program, allocated = case.named, WAYS[case.way].allocated
    if allocated and program == "auto" and (shutil.which("podman") or not _has_slurm()):
        program = "podman"
    if Path(program).name.startswith("podman") and (allocated or shutil.which(program)):
        return case.choice("podman", image_format="oci", program=program)
    return None


def _apptainer(case: Situation) -> RuntimeChoice:
    """Take any other image. Nodes are taken to be like this host, unless the site loads its runtime from a module."""
    project, site, image = case.project, case.site, for_apptainer(case.project, case.image)
    if not WAYS[case.way].loads_modules:
        mode = apptainer.working_mode(project, image, offline=case.offline)
        fields = {"program": str(mode.program), "program_dir": str(mode.program.parent)}
        return case.choice("apptainer", *mode.options, image_format="sif", **fields)
    program = apptainer.chosen_runtime(project) or (site.runtime if site.format == "sif" else "auto")
    fields = {"program": "" if program == "auto" else program, "image_dir": site.image_dir}
    if not site.modules and (program == "auto" or _has_slurm()):
        with suppress(KilnError):
            mode = apptainer.working_mode(project, image)
            if program in ("auto", mode.program.name, str(mode.program)):
                folder = "" if str(mode.program.parent) in os.defpath.split(":") else str(mode.program.parent)
                return case.choice("apptainer", *mode.options, image_format="sif", program_dir=folder, **fields)
    return case.choice("apptainer", image_format="sif", **fields)


RUNTIMES = {
    "pyxis": Runtime(("sqsh",), "kiln_pyxis", _pyxis, unmountable=",:"),
    "podman": Runtime(("oci",), "kiln_podman", _podman, unmountable=":", uses_tags=True),
    "apptainer": Runtime(("sif", "sqsh", "oci"), "kiln_apptainer", _apptainer),
    "docker": Runtime(("docker",), "kiln_docker", unmountable=":", uses_tags=True),
    "env": Runtime(("env",), "kiln_plain_environment"),
}


def choose_runtime(case: Situation) -> RuntimeChoice:
    """Return the first runtime of the table that takes the image."""
    rows = ((name, row) for name, row in RUNTIMES.items() if case.image.kind in row.formats)
    return next(filter(None, (row.probe(case) if row.probe else RuntimeChoice(name=name) for name, row in rows)))


def for_apptainer(project: Project, image: Image) -> Image:
    """Return the image as Apptainer can start it, which for an OCI archive is an unpacked copy in the cache."""
    return SifImage(image.unpacked(project), image.manifest) if isinstance(image, OciArchive) else image


def _has_slurm() -> bool:
    return shutil.which("sbatch") is not None
