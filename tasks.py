"""torchkiln's commands, and those for working on torchkiln itself. `invoke --list` shows them."""

from invoke import Collection

from torchkiln.cli import collection, developing

namespace = Collection(*collection.tasks.values(), developing.test, developing.lint, developing.pins, developing.speed)
