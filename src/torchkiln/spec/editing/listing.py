"""One list of packages in a file, as every format's editor presents it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(kw_only=True)
class Listing(ABC):
    """Each method returns the whole file's new text. The listing is then spent, and the file is read again."""

    entries: Sequence[str]
    """Each is written as a requirement of pip's or of conda's."""
    is_conda: bool = False
    is_main: bool = True
    """New packages go to a main list, and not to that of an extra or a group."""
    needs_names: bool = False
    """Here an address must be written as `name @ address`."""

    @abstractmethod
    def append(self, entry: str) -> str: ...

    @abstractmethod
    def replace(self, index: int, entry: str) -> str: ...

    @abstractmethod
    def remove(self, index: int) -> str: ...
