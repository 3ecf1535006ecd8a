"""An image that has been put together, from which each output is written."""

from dataclasses import dataclass

from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import Manifest
from torchkiln.platforms import Platform

# These layers are not packages. The layer of a pip package is named pip:NAME, and that of a conda package NAME.
BASE_LAYER, OWN_LAYER, RECORDS_LAYER = "(base)", "(torchkiln)", "(records)"


@dataclass(frozen=True)
class Assembly:
    tree: Tree
    manifest: Manifest
    platform: Platform
