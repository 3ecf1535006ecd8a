"""What is known of a package of the user's own, whose code stays where it is."""

from torchkiln.system.records import Model

UNKNOWN_VERSION = "0"
SCRIPT_GROUPS = ("console_scripts", "gui_scripts")


class OwnPackage(Model):
    name: str
    version: str
    file: str
    """This file declares it. All paths start at the top of the project."""
    folders: tuple[str, ...]
    """Its modules are imported from these."""
    renamed: dict[str, str]
    """Each of these packages lies in a folder of another name."""
    requires: tuple[str, ...]
    entry_points: dict[str, dict[str, str]]
