"""torchkiln's commands, and those for working on torchkiln itself. `invoke --list` shows them."""

from invoke import Collection

from torchkiln.cli import collection
from torchkiln.cli.commands import development

namespace = Collection(
    *collection.tasks.values(), development.test, development.lint, development.pins, development.speed
)
