"""An image that has been put together, from which each output is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln.catalog.platforms import Platform
from torchkiln.image.formats.file import File
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import Manifest
from torchkiln.system.files import fingerprint, sha256_file

# These layers are not packages. The layer of a pip package is named pip:NAME, and that of a conda package NAME.
BASE_LAYER, OWN_LAYER, RECORDS_LAYER = "(base)", "(torchkiln)", "(records)"


@dataclass(frozen=True)
class Assembly:
    tree: Tree
    manifest: Manifest
    platform: Platform

    def key_of(self, files: Sequence[File]) -> str:
        """Return a hash that changes whenever one of these files does, without reading them."""
        # A cached layer's name is a hash of all that it is made from. The records' layer has no such name.
        sources = {name: layer.file.name for name, layer in zip(self.tree.names, self.tree.layers, strict=True)}
        sources[RECORDS_LAYER] = sha256_file(self.tree.layers[-1].file)
        listed = [[file.path, file.mode, file.target, file.size and sources[file.layer]] for file in files]
        return fingerprint([self.tree.codec.identity, listed])


Assembler = Callable[[Callable[[Layer], None]], Assembly]
"""This puts an image together. Meanwhile it hands the packages' layers to its argument, the largest first."""
