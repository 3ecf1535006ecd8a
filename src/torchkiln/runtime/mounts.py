"""The host's folders and files that a container must see, so that the paths a user works with lead somewhere."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from string import Template

# These two patterns are also written into batch scripts, so they keep to what bash knows.
PATH_VARIABLES = (
    r"^(TMP|TEMP|[A-Z_]*(TMPDIR|CACHE|SCRATCH)[A-Z_]*|(HF|TORCH)_HOME|TORCH_EXTENSIONS_DIR|MIOPEN_USER_DB_PATH"
    r"|[A-Z0-9_]*(CA_BUNDLE|CA_CERTS|CAINFO|CERT_FILE|CERT_DIR|_CERT|ROOTS_FILE_PATH))$"
)
"""A variable with such a name holds a path that programs write to, or need for HTTPS."""
SYSTEM_FOLDERS = r"^/(opt|var)?/*$|^/(usr|etc|proc|sys|dev|bin|sbin|lib|lib32|lib64|opt/env)(/|$)"
"""Mounting one of these would hide the image's own."""

# Looking for links must stay quick in a project that holds a data set.
_MOST_ENTRIES, _MOST_IN_A_FOLDER, _DEEPEST = 5000, 500, 4
_MANY_NEIGHBOURS = 5


class Deferred(str):
    """A path whose $VARIABLES are filled in only where the container starts, as $SLURM_TMPDIR must be."""


@dataclass(frozen=True)
class Mount:
    source: str
    target: str = ""
    """With no target, the folder has the same path inside."""
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target or self.source}{':ro' if self.read_only else ''}"

    @property
    def is_plain(self) -> bool:
        """This says whether the paths are free of the characters that --bind splits at."""
        return not re.search(r'[,:"\\]', self.source + self.target)

    @property
    def option(self) -> str:
        """This is Apptainer's option for it."""
        if self.is_plain:
            written = str(self) if self.target not in ("", self.source) or self.read_only else self.source
            return type(self.source)(f"--bind={written}")
        fields = [f"src={self.source}", f"dst={self.target or self.source}"]
        quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
        return f"--mount=type=bind,{quoted}{',ro' if self.read_only else ''}"

    @property
    def pair(self) -> str:
        """This is how podman and pyxis take it."""
        return type(self.source)(self)

    def here(self) -> "Mount":
        if isinstance(self.source, Deferred):
            return replace(self, source=expand(self.source, os.environ), target=expand(self.target, os.environ))
        return self


def parse_bind(text: str) -> Mount:
    """Read a profile's SOURCE[:TARGET[:ro]]."""
    source, target, mode = [*text.split(":"), "", ""][:3]
    form = Deferred if isinstance(filled_in(text), Deferred) else filled_in
    return Mount(form(source), form(target), read_only=mode == "ro")


def filled_in(path: str) -> str:
    """Fill in a profile's path now, unless a variable in it is unset or belongs to one job."""
    names = re.findall(r"\$\{?([A-Za-z_]\w*)", path)
    job = os.environ.get("SLURM_JOB_ID")
    if any(
        not os.environ.get(n) or n.startswith("SLURM") or "TMP" in n or (job and job in os.environ[n]) for n in names
    ):
        return Deferred(path)
    return Template(path).safe_substitute(os.environ)


def expand(text: str, environ: Mapping[str, str]) -> str:
    """Fill in a text's $VARIABLES. The result is empty if one is not set."""
    try:
        return Template(text).substitute({name: value for name, value in environ.items() if value})
    except (KeyError, ValueError):
        return ""


def can_mount(folder: str) -> bool:
    return not re.search(SYSTEM_FOLDERS, folder)


def path_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that name a file, or a folder which can be mounted."""
    named = ((name, value) for name, value in environ.items() if re.search(PATH_VARIABLES, name))
    return {
        name: value
        for name, value in named
        if value.startswith("/") and Mount(value).is_plain and (os.path.isfile(value) or can_mount(value))  # noqa: PTH113
    }


def without_inner_links(environ: Mapping[str, str], cwd: Path | None) -> dict[str, str]:
    """Return the real path for each such variable that leads through a link in a folder which is mounted anyway.

    Apptainer cannot mount anything over that link, as with a ~/.cache that has been moved to a scratch disk.
    """
    mounted = {Path(folder) for folder in (environ.get("HOME"), "/tmp", cwd) if folder}
    return {
        name: os.path.realpath(value)
        for name, value in path_variables(environ).items()
        if any(mounted & set(part.parents) and os.path.islink(part) for part in (Path(value), *Path(value).parents))  # noqa: PTH114
    }


def link_targets(root: Path, skipped: Path) -> list[str]:
    """Return the places outside the project that its symbolic links lead to."""
    targets = [path for path in dict.fromkeys(_linked(root, skipped)) if not path.is_relative_to(root)]
    # Many links into one folder, as a split of a data set has, need just that folder.
    crowded = {
        folder for folder, count in Counter(path.parent for path in targets).items() if count >= _MANY_NEIGHBOURS
    }
    places = dict.fromkeys(
        path.parent if path.parent in crowded and can_mount(str(path.parent)) else path for path in targets
    )
    return [str(path) for path in places if not any(parent in places for parent in path.parents)]


def _linked(root: Path, skipped: Path) -> Iterator[Path]:
    waiting, budget = deque([(root, 1)]), _MOST_ENTRIES
    while waiting and budget > 0:
        folder, depth = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in islice(listing, _MOST_ENTRIES if depth == 1 else _MOST_IN_A_FOLDER):
                budget -= 1
                path = Path(entry.path)
                if entry.is_symlink() and os.path.exists(path):  # noqa: PTH110
                    # The link holds this path, which may pass through other links that the container lacks.
                    written = Path(os.path.normpath(folder / path.readlink()))
                    path = path.resolve()
                    yield from filter(lambda each: can_mount(str(each)), (path, written))
                hidden = entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules", "site-packages")
                if depth < _DEEPEST and not hidden and path != skipped and can_mount(str(path)) and entry.is_dir():
                    waiting.append((path, depth + 1))
