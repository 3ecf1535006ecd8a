"""Letting the project's own packages meet what their dependencies require, so that no index is asked for them."""

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln.lock.solve.local_index import Stub
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.spec.readers.package_metadata import own_packages


def working_copy_stubs(project: Project, spec: Spec) -> list[Stub]:
    """Return a stub for each own package. One with no real version gets none, as it would fail every range."""
    packages = own_packages(project, spec)
    return [
        Stub(canonicalize_name(each.name), each.version) for each in packages if Version(each.version) > Version("0")
    ]
