"""Reading what the layers hold, without running any of it."""

import re
from collections.abc import Iterable

from packaging.utils import canonicalize_name

from torchkiln.image.assembly import BASE_LAYER, OWN_LAYER
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import ENVIRONMENT, TorchBuild
from torchkiln.lock.model import Lock
from torchkiln.system.errors import InputError

_MODULE = re.compile(r"((?:\w+/)+)__init__\.py|(\w+)(?:\.py|\.[\w-]+\.so)")
NOT_THE_PACKAGE = re.compile(r"(tests?|testing|docs?|examples?|benchmarks|scripts|setup)(\.|$)|_")


def site_packages(lock: Lock) -> str:
    return f"{ENVIRONMENT}/lib/python{lock.python_series}/site-packages"


def installed_torch(tree: Tree, lock: Lock) -> TorchBuild:
    """Return what the installed torch says that it is, which must be the lock's variant."""
    text = tree.read(f"{site_packages(lock)}/torch/version.py").decode(errors="replace")
    values = dict(re.findall(r"""^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))
    version = values.get("__version__", lock.record.torch["torch"])
    build = TorchBuild(version=version, cuda=values.get("cuda"), hip=values.get("hip"))
    if text and not build.is_of(lock.variant):
        message = f"the torch that {lock.label} names is {build}, not a {lock.variant.name} build"
        raise InputError(message, "lock again from another --source, or check the mirror")
    return build


def requested_modules(tree: Tree, lock: Lock) -> tuple[str, ...]:
    """Return the modules that stand for the packages which the spec names. A program has none."""
    layers, site = dict(zip(tree.names, tree.layers, strict=True)), f"{site_packages(lock)}/"
    depends = {package.name: package.depends for package in lock.conda}
    modules: set[str] = set()
    for name in lock.record.requested:
        # The files of a metapackage such as matplotlib are in matplotlib-base.
        parts = [name, f"pip:{name}", *(each for each in depends.get(name, ()) if name in each.split("-"))]
        paths = (entry.path for part in parts if part in layers for entry in layers[part].entries)
        modules.update(_main_modules(name, (path.removeprefix(site) for path in paths if path.startswith(site))))
    return tuple(sorted(modules - {"torch", "pip", "setuptools"}))


def top_modules(tree: Tree, lock: Lock) -> tuple[str, ...]:
    """Return the name of everything in site-packages that could be imported."""
    names = (name.partition(".")[0] for name in tree.names_in(site_packages(lock)))
    return tuple(sorted({name for name in names if name.isidentifier()}))


def gpu_code(tree: Tree) -> dict[str, tuple[str, ...]]:
    layers = zip(tree.names, tree.layers, strict=True)
    return dict(sorted((name.removeprefix("pip:"), tuple(layer.gpu_code)) for name, layer in layers if layer.gpu_code))


def package_sizes(tree: Tree) -> dict[str, int]:
    layers = zip(tree.names, tree.layers, strict=True)
    sizes = {name.removeprefix("pip:"): sum(entry.size for entry in layer.entries) for name, layer in layers}
    return {name: size for name, size in sorted(sizes.items()) if name not in (BASE_LAYER, OWN_LAYER)}


def _main_modules(name: str, paths: Iterable[str]) -> list[str]:
    found = {(m[1] or m[2]).strip("/").replace("/", ".") for path in paths if (m := _MODULE.fullmatch(path))}
    public = [module for module in found if not NOT_THE_PACKAGE.match(module)]
    depth = min((module.count(".") for module in public), default=0)
    top = sorted(module for module in public if module.count(".") == depth)
    return [module for module in top if canonicalize_name(module) == canonicalize_name(name)] or top[:3]
