"""Runs torchkiln in a fork of a process that has imported it already, since importing takes longer than most commands.

A fork, unlike a call in the tests' own process, has its own variables, folder and signals, and may exec.
"""

import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torchkiln
from torchkiln.__main__ import main

# huggingface_hub reads its variables when it is imported.
_MODULES = [each.name for each in pkgutil.walk_packages(torchkiln.__path__, "torchkiln.") if "hugging" not in each.name]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *_MODULES])


def run_forked(arguments, folder, env, stdin):
    with tempfile.TemporaryDirectory() as name:
        streams = [Path(name, each) for each in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin)
        child = _FORKS.Process(target=_become_torchkiln, args=(arguments, folder, env, streams))
        child.start()
        child.join()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(path.read_text() for path in streams[1:]))


def _become_torchkiln(arguments, folder, env, streams):
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if number else os.O_RDONLY), number)
    sys.stdin, sys.argv = open(0, closefd=False), ["torchkiln", *arguments]  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    main()
