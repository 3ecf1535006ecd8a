"""Keeping what a Dockerfile put in its user's home folder within reach, although Apptainer mounts the caller's."""

import re

from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Instruction

_NAMES_HOME = r"""(?<![^\s=:>"'])~(?![^/\s;])|\$\{?HOME\b|(?<![\w./-])/(root(?![\w.-])|home/[^/\s]+/)|\bcd *(&&|;)"""
_INSTALLS_THERE = (
    r"pip\S* install.* --user\b|PIP_USER|\b(conda|mamba) (shell )?init\b|\bpipx install|\buv (tool|python) install"
    r"|git config --global|git lfs install|rustup|astral\.sh/uv|python-poetry\.org"
    r"|conda\S*\.sh\s+(-\w+\s+)*-b\b(?!.* -p)"
    r"|from_pretrained|torch\.hub|nltk\.download|(huggingface-cli|\bhf) download"
)
# If the home folder is not the one that was copied to /.home, something has been mounted over it.
_FIND_HOME = """if IMAGE_HOME=$(PATH=/usr/bin:/bin; readlink /.singularity.d/home); then
    (PATH=/usr/bin:/bin; [ "$(stat -c %d:%h "$IMAGE_HOME" 2>&1)" = "$(stat -c %d:%h /.home)" ]) ||
        PATH=$(echo "$PATH" | /bin/sed "s,$IMAGE_HOME/,/.home/,g") IMAGE_HOME=/.home
    export IMAGE_HOME PYTHONUSERBASE="${PYTHONUSERBASE:-$IMAGE_HOME/.local}"
fi"""
# Caches stay writable, in the caller's home, unless the image has brought models in its own.
_ENTER_HOME = """\
ls /.home/.cache 2>/dev/null | grep -qvxE 'pip|uv' || export XDG_CACHE_HOME="${XDG_CACHE_HOME:-$HOME/.cache}"
export HOME="${IMAGE_HOME:-$HOME}\""""


def note_use(stage: Stage, instruction: Instruction) -> None:
    """Remember the first step that puts something in the home folder."""
    if instruction.keyword not in ("RUN", "COPY", "ADD", "ENV", "WORKDIR"):
        return
    text = "\n".join([instruction.text, *(heredoc.content for heredoc in instruction.heredocs)])
    if instruction.keyword in ("COPY", "ADD"):
        text = instruction.text.split()[-1]  # only the destination is in this image
    text = re.sub(r"\b(rm|useradd|adduser|chown) [^&;|\n]*", "", text)  # tidying up puts nothing there
    in_home = instruction.keyword != "ENV" and stage.workdir and stage.workdir.text
    # pip falls back on the home folder for a user who cannot write to Python's own.
    pattern = "|".join([_NAMES_HOME, _INSTALLS_THERE, *([r"pip\S* install"] if stage.user else [])])
    if re.search(pattern, text) or (in_home and re.match(r"/root(/|$)", in_home)):
        stage.home_used_by = stage.home_used_by or instruction


def warn_of_limits(stage: Stage) -> None:
    if stage.home_used_by and stage.has_shell:
        message = (
            "this step uses the home folder. `apptainer run` makes that one HOME, read-only, and `exec` keeps yours. "
            "If both are at one path, as /root is for root, full paths into it need --no-home"
        )
        stage.warn(stage.home_used_by, message)


def build_lines(stage: Stage) -> list[str]:
    return ["kiln_keep_home"] if stage.home_used_by and stage.has_shell else []


def environment_lines(stage: Stage) -> list[str]:
    return [_FIND_HOME] if build_lines(stage) else []


def run_lines(stage: Stage) -> list[str]:
    return [_ENTER_HOME] if build_lines(stage) else []
