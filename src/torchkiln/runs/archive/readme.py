"""The page that tells an archive's reader how to run it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent

from torchkiln.catalog.flavors import Variant
from torchkiln.runs.builds import manifest_of
from torchkiln.runs.store import Run
from torchkiln.runtime.apptainer import GPU_FLAGS

_OPENING = """\
# Recorded runs

This archive holds the code, the container image and the results of the runs below. It runs a program, so use it only
if you trust its authors. With torchkiln, this runs it again and compares the results. It needs no network:

    torchkiln replay --trust ARCHIVE.tar

Apptainer alone is enough to run it. Unpack the archive into an empty folder, and check it there:

    sha256sum --check --quiet SHA256SUMS

`outputs/` has the checkpoints and tables that the runs wrote, each in a folder that is named after its sha256.
"""


def readme(runs: Sequence[tuple[Run, str]], *, with_inputs: bool) -> str:
    """Return the page for these runs, each of which comes with the name of its image in the archive."""
    return _OPENING + "".join(f"\n{part}\n" for run, image in runs for part in _section(run, image, with_inputs))


def _section(run: Run, image: str, with_inputs: bool) -> Iterator[str]:
    yield f"## Run {run.id}"
    if run.inputs and not with_inputs:
        yield "It reads data that is not in this archive. Put that at these paths, which start at the run's code:"
        yield _block("\n".join(run.inputs))
    if run.needs_slurm:
        yield "This was a Slurm job with several processes. Each of them was started as below."
    yield _block("\n".join(_commands(run, image, with_inputs)))
    if run.outputs:
        yield "It wrote these files:"
        yield _block("\n".join(f"{digest}  {place}" for place, digest in run.outputs.items()))


def _commands(run: Run, image: str, with_inputs: bool) -> Iterator[str]:
    """Yield shell commands that start in the unpacked archive."""
    record, manifest, code = run.record, manifest_of(run), Path("code", run.id)
    folders = {code / record.workdir, *(code / Path(place).parent for place in record.writes if place[0] != "/")}
    folders |= {code / place for place in run.folders_at_the_start if place[0] != "/"}
    yield shlex.join(["mkdir", "-p", *sorted(map(str, folders))])
    options = [*GPU_FLAGS[Variant(manifest.variant).vendor if manifest else "cpu"], "--bind", f"{code}:/project"]
    for place, digest in run.inputs.items() if with_inputs else ():
        options += ["--bind", f"inputs/{digest}:{Path('/project', place)}:ro"]
    for folder, place in record.data.items():
        pack = f"inputs/{run.inputs.get(place)}" if with_inputs else code / place
        options += ["--bind", f"{pack}:{Path('/project', run.place_of(folder))}:image-src=/,ro"]
    variables = {"TORCHKILN_PROJECT": "/project", **run.stamps, **run.variables}
    if record.extras:
        options += ["--bind", f"extras/{run.id}:/extras"]
        variables = {"PYTHONPATH": "/extras"} | variables
    if run.models:
        options += ["--bind", "models:/models"]
        variables |= {"HF_HUB_CACHE": "/models/hub", "HF_HUB_OFFLINE": "1"}
    assignments = [f"{name}={value}" for name, value in variables.items()]
    words = [word.replace(f"{record.root}/", "/project/") for word in (*assignments, *run.command)]
    start = ["apptainer", "exec", *options, "--pwd", str(Path("/project", record.workdir)), image]
    yield f"{shlex.join(start)} \\\n  {shlex.join(['env', *words])}"


def _block(text: str) -> str:
    """Return text as a block of code, in which Markdown takes nothing for markup."""
    return indent(re.sub(r"\r\n?", "\n", text), "    ")
