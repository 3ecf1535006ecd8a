"""Telling when a package fails only because its wheels need a newer glibc than the lock is for."""

import re

from packaging.specifiers import SpecifierSet

from torchkiln.catalog.target import Target
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.project.model import Project
from torchkiln.project.settings import GLIBCS
from torchkiln.spec.model import Spec
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.system.errors import Unsatisfiable


def glibc_needed(project: Project, others: OtherIndexes, pythons: set[str], name: str, specifier: str) -> str:
    """Return the `glibc` setting at which these versions first have a wheel. It is empty if that is no newer."""
    wheels = ((link.filename, wheel_identity(link.url)) for link in others.files_of(name))
    files = [filename for filename, wheel in wheels if wheel and wheel[1] in SpecifierSet(specifier)]
    for glibc in GLIBCS[GLIBCS.index(project.settings.glibc) :]:
        if any(Target(project.platform, python, glibc).best_wheel(files) for python in pythons):
            return "" if glibc == project.settings.glibc else glibc
    return ""


def advice(glibc: str) -> str:
    return f'lock with TORCHKILN_GLIBC={glibc}, or set glibc = "{glibc}" in torchkiln.toml; the built-in base has it'


def blame_glibc(project: Project, others: OtherIndexes, spec: Spec, pythons: set[str], error: Unsatisfiable) -> None:
    """Raise a clearer error than the solver's, if glibc is the cause."""
    blamed = {
        (item.name, item.specifier): f" ({item.origin})"
        for item in spec.pip
        if item.name in error.detail and not item.url
    }
    for name, version in re.findall(r"Wheels are available for `([\w.-]+)` \(v([^)]+)\)", error.detail):
        blamed.setdefault((name, f"=={version}"), "")
    for (name, specifier), where in blamed.items():
        if glibc := glibc_needed(project, others, pythons, name, specifier):
            message = f"{name}{specifier}{where} has wheels only for glibc {glibc} or newer"
            raise Unsatisfiable(f"{message}, and the lock is for {project.settings.glibc}", advice(glibc)) from error
    asked = [each for each in re.findall(r"__glibc >=(2\.\d+)", error.detail) if each in GLIBCS]
    if asked and GLIBCS.index(min(asked)) > GLIBCS.index(project.settings.glibc):
        raise Unsatisfiable(error.message, advice(min(asked)), error.detail) from error
