"""The notes that runtime/slurm_jobs.sh leaves of jobs which programs submit from inside an image.

A note is a list of words, each ended by a zero byte: the format, the job's id, its cluster, the time, the image,
the snapshot, what squeue said of its tasks, and then the arguments of sbatch.
"""

import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from torchkiln.cluster.arrays import format_indices
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError


def read_note(project: Project, path: Path) -> dict[str, Any]:
    """Return a note as the fields of a job's record."""
    try:
        form, number, cluster, time, image, snapshot, listed, *words = os.fsdecode(path.read_bytes()).split("\0")[:-1]
        submitted = datetime.fromtimestamp(int(time), timezone.utc)
    except (OSError, ValueError) as error:
        raise InputError(f"{project.label(path)} cannot be read as the note of a job", "delete it") from error
    if form != "1":
        raise InputError(f"{project.label(path)} has format {form}; this torchkiln reads format 1", "upgrade torchkiln")
    tasks = [line.partition("|")[::2] for line in listed.splitlines() if "|" in line]
    array = format_indices(sorted(int(index) for index, _ in tasks if index.isdecimal()))
    stem = project.place(project.settings.logs_dir / f"sbatch-{number}")
    return {
        "id": number,
        "cluster": cluster,
        "name": tasks[0][1] if tasks else "sbatch",
        "site": "",
        "array": array,
        "submitted": submitted,
        "user": path.stat().st_uid,
        "images": [project.place(Path(image))],
        "sbatch": words,
        "log": f"{stem}{'_*' if array else ''}.log",
        "script": f"{stem}.sh",
        "snapshot": project.place(Path(snapshot, "code")) if snapshot else None,
    }
