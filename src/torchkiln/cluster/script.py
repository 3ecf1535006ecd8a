"""Scripts that a person can read, keep and edit. Pure functions; the text is in templates/."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from torchkiln.cluster.allocation import Allocation

TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Container:
    """How a node gets into an image."""

    images: tuple[Path, ...]
    vendor: str
    modules: tuple[str, ...]
    runtime: str
    """A program; `auto` for whichever the node has; `env` for plain environments, which need none."""
    fallback: Path | None
    """The runtime that works here, for a node that has none on its PATH."""
    options: tuple[str, ...]
    binds: tuple[str, ...]
    local_dir: str
    models: Path


@dataclass(frozen=True)
class Work:
    kind: str
    """command, each, distributed or bench."""
    argv: tuple[str, ...]
    """The command; for `each`, the lines; for `bench`, its options."""
    monitor: bool = False
    doctor: tuple[str, ...] = ()
    """The device to check in each image; none for no check."""
    folders: tuple[Path, ...] = ()
    """Those that it writes to outside the project."""


def batch_script(name: str, folder: Path, logs: Path, allocation: Allocation, container: Container, work: Work) -> str:
    # Slurm reads % in a log's path as the start of a field.
    log = f"{str(logs / name).replace('%', '%%')}-%j.log"
    options = [("--job-name", name), *allocation.options, ("--chdir", str(folder)), ("--output", log)]
    directives = [_Verbatim(_directive(*option)) for option in options]
    return _render("job.sh.j2", name=name, directives=directives, logs=logs, job=allocation, c=container, work=work)


def shell_script(container: Container, words: Sequence[str]) -> str:
    return _render("shell.sh.j2", c=container, words=tuple(words))


def kernel_script(container: Container) -> str:
    return _render("kernel.sh.j2", c=container)


def quote(word: str) -> str:
    """One word for bash. sbatch refuses a script with a carriage return in it, so such characters are escaped."""
    if not re.search(r"[\x00-\x1f\x7f\udc80-\udcff]", word):
        return shlex.quote(word)
    plain = {byte: chr(byte) for byte in range(32, 127)} | {10: r"\n", 39: r"\'", 92: r"\\"}
    return "$'" + "".join(plain.get(byte, rf"\x{byte:02x}") for byte in word.encode(errors="surrogateescape")) + "'"


def _directive(name: str, value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"{name}{'=' if name.startswith('--') else ' '}{value}" if value else name


class _Verbatim(str):
    """Goes into a script as it is."""


def _as_words(value: object) -> str:
    if isinstance(value, _Verbatim):
        return value
    return " ".join(map(_as_words, value)) if isinstance(value, list | tuple) else quote(str(value))


@cache
def _templates() -> jinja2.Environment:
    """Whatever a template prints is quoted for the shell."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        finalize=_as_words,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#array[@]}
    )


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)
