"""The `torchkiln` command."""

from invoke import Config, Program

from torchkiln import __version__
from torchkiln.cli import collection


class _Isolated(Config):
    """Keeps a user's invoke.yaml and INVOKE_ variables, which are meant for their own tasks, out."""

    prefix = "torchkiln_invoke"


def main() -> None:
    Program(__version__, collection, name="torchkiln", binary="torchkiln", config_class=_Isolated).run()
