"""What a job's script needs to have its program watched: the settings, and a copy of the watcher."""

from functools import cache
from pathlib import Path

from torchkiln import watch
from torchkiln.catalog.target import PYTHONS
from torchkiln.cluster.allocation import ResourceRequest
from torchkiln.project.request import JobRequest, checked
from torchkiln.system.claims import new_folder
from torchkiln.system.durations import parse_duration
from torchkiln.system.errors import InputError, UsageError
from torchkiln.system.files import fingerprint, overwrite

_PACKAGE = Path(watch.__file__).parent
_UNITS = {"K": 10, "M": 20, "G": 30, "T": 40}


def watch_settings(request: JobRequest, resources: ResourceRequest, *, has_packs: bool) -> tuple[str, ...]:
    """Return the words of kiln_watch. They name only the resources that the user chose, and so could ask less of."""
    if request.no_watch:
        if request.monitor or request.stop_if_idle:
            flag = "--monitor" if request.monitor else "--stop-if-idle"
            raise UsageError(f"{flag} does not go with --no-watch", "give one of them")
        return ()
    mem = resources.mem or "0"
    settings = {
        "on": 1,
        "monitor": int(request.monitor),
        "stop": _idle_seconds(request.stop_if_idle) if request.stop_if_idle else 0,
        "data": "staged" if request.stage else "packed" if has_packs else "",
        "mem": int(mem.rstrip("KMGT")) << _UNITS.get(mem[-1], _UNITS["M"]),
        "cpus": resources.cpus,
        "time": 0 if resources.warn else resources.seconds,  # the last run of a requeued job says nothing of that
    }
    return tuple(f"{name}={value}" for name, value in settings.items() if value)


def _idle_seconds(text: str) -> int:
    advice = "give the minutes, as in 30, or write it as 90s or 2h"
    checked("--stop-if-idle", text, r"[0-9]{1,6}(\.[0-9]+)?[smh]?", advice)
    try:
        return parse_duration(text if text[-1].isalpha() else f"{text}m")
    except ValueError as error:
        raise InputError(f"--stop-if-idle cannot be {text!r}", advice) from error


@cache
def _files() -> dict[str, str]:
    """Return the files of a folder that Python can run, and can also take for PYTHONUSERBASE or PYTHONPATH."""
    files = {f"_torchkiln_watch/{path.relative_to(_PACKAGE)}": path.read_text() for path in _PACKAGE.rglob("*.py")}
    hooks = ["sitecustomize.py", *(f"lib/python{python}/site-packages/usercustomize.py" for python in PYTHONS)]
    start = "from _torchkiln_watch.start import main\n\nmain()\n"
    return files | dict.fromkeys(hooks, files["_torchkiln_watch/hook.py"]) | {"__main__.py": start}


def watcher_name() -> str:
    return f"watch-{fingerprint(_files())[:12]}"


def store_watcher(folder: Path) -> None:
    """Copy the watcher beside the library, under its hash, whole or not at all."""
    target = folder / watcher_name()
    if not target.exists():
        with new_folder(target) as draft:
            for name, text in _files().items():
                overwrite(draft / name, text)
