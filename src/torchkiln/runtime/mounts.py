"""The host's folders and files that a container must see, so that the paths a user works with lead somewhere."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from string import Template

from torchkiln.runtime.patterns import PATTERNS
from torchkiln.runtime.run_spec import Mount
from torchkiln.system.watching import watch

# Looking for links must stay quick in a project that holds a data set.
_MOST_ENTRIES, _MOST_IN_A_FOLDER, _DEEPEST = 5000, 500, 4
_MANY_NEIGHBOURS = 5


def parse_bind(text: str) -> Mount:
    """Read a profile's SOURCE[:TARGET[:ro]]."""
    source, target, mode = [*text.split(":"), "", ""][:3]
    if filled_in(text) is None:
        return Mount(source=source, target=target, read_only=mode == "ro", on_node=True)
    return Mount(source=filled_in(source) or "", target=filled_in(target) or "", read_only=mode == "ro")


def filled_in(path: str) -> str | None:
    """Return a path with its $VARIABLES filled in, or None if one of them is unset or belongs to a single job."""
    names = re.findall(r"\$\{?([A-Za-z_]\w*)", path)
    job = os.environ.get("SLURM_JOB_ID")
    if any(
        not os.environ.get(n) or n.startswith("SLURM") or "TMP" in n or (job and job in os.environ[n]) for n in names
    ):
        return None
    return Template(path).safe_substitute(os.environ)


def expand(text: str, environ: Mapping[str, str]) -> str:
    """Fill in a text's $VARIABLES. The result is empty if one is not set."""
    try:
        return Template(text).substitute({name: value for name, value in environ.items() if value})
    except (KeyError, ValueError):
        return ""


def can_mount(folder: str) -> bool:
    return not re.search(PATTERNS["system_folders"], folder)


def path_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that name a file, or a folder which can be mounted."""
    named = ((name, value) for name, value in environ.items() if re.search(PATTERNS["path_variables"], name))
    return {
        name: value
        for name, value in named
        if value.startswith("/") and (os.path.isfile(value) or can_mount(value))  # noqa: PTH113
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
                if entry.is_symlink():
                    watch(path)  # its target may come or go
                if entry.is_symlink() and os.path.exists(path):  # noqa: PTH110
                    # The link holds this path, which may pass through other links that the container lacks.
                    written = Path(os.path.normpath(folder / path.readlink()))
                    path = path.resolve()
                    yield from filter(lambda each: can_mount(str(each)), (path, written))
                hidden = entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules", "site-packages")
                if depth < _DEEPEST and not hidden and path != skipped and can_mount(str(path)) and entry.is_dir():
                    waiting.append((path, depth + 1))
