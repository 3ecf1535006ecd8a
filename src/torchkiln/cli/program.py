"""The collection as a program of its own, which needs no tasks.py."""

from invoke import Config, Program

from torchkiln import __version__
from torchkiln.cli import collection


class _Isolated(Config):
    """Keeps a user's invoke.yaml and INVOKE_ variables, which are meant for their own tasks, out."""

    prefix = "torchkiln_invoke"


def run_program() -> None:
    Program(__version__, collection, name="torchkiln", binary="torchkiln", config_class=_Isolated).run()
