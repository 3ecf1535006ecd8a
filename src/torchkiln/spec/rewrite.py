"""Turning a document into a spec: whatever chooses torch's build is taken out, with a note."""

import re
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CORE, EXTENSIONS
from torchkiln.conda.lockfile import ALIAS
from torchkiln.net.mirrors import DEFAULT_CONDA_ALIAS, default_pip_index
from torchkiln.net.urls import redact
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.conda_syntax import pip_ranges
from torchkiln.spec.model import (
    Action,
    Address,
    CondaItem,
    Document,
    Hint,
    Note,
    Pin,
    PipItem,
    Spec,
    applies,
    python_pin,
)
from torchkiln.spec.pairings import torch_pins
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import RENAMED, is_public, is_the_flavors, matches
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

COMMUNITY = "conda-forge"
PIP_RUNS_LAST = "the pip section pins it too, and pip runs last"

_OWNS_TORCH = "the flavor decides which build of torch is taken"
_OWNS_CUDA = "the flavor's torch brings its own GPU libraries"
_FOREIGN = "for another system, or a part of conda itself"
_EXPORT = "the lock follows the export's versions, but not its binaries"
_PYTHONS = [f"3.{minor}" for minor in range(6, 20)]
_VARIANT = re.compile(r"(?<![a-z])(?:cu(\d{2,3})(?!\d)|cuda_?(\d\d)\.?(\d)|(rocm\d+(?:\.\d+)+)|(cpu))")
_TORCH_SERIES = re.compile(r"(?<![a-z])(?:pt(\d)(\d+)|torch-?(\d)\.(\d+))")


def rewrite(document: Document) -> Spec:
    with_build = sum(bool(item.build) and "*" not in item.build for item in document.conda)
    internals = sum(matches("conda.plumbing", item.name) and bool(item.version) for item in document.conda)
    spec = Spec(
        platform=document.platform,
        python=list(document.python),
        notes=list(document.notes),
        preferred=list(document.preferred),
        editable=document.editable,
        locked=document.locked,
        locked_in=document.locked_in,
        exported=document.exported or with_build >= 3 or internals >= 5,
    )
    for name in ("hashed", "hashed_in", "no_binary", "only_binary", "variables", "exclude_newer", "refusals"):
        setattr(spec, name, getattr(document, name))
    for address in (*document.addresses, *document.routes):
        if address.kind == "channel":
            _channel(spec, address)
        elif not (document.without_pypi and address.kind == "index"):
            _index(spec, address)
    spec.without_pypi = document.without_pypi or _replacement_of_pypi(document, spec)
    for conda_item in document.conda:
        _conda(spec, replace(conda_item, marker=document.selectors.get(conda_item.origin, "")))
    pinned = {item.name for item in document.pip if item.specifier.startswith("==")}
    is_a_freeze = (
        spec.exported or sum(matches("pip.cuda", name) or matches("pip.indirect", name) for name in pinned) > 2
    )
    for item in document.pip:
        if selector := document.selectors.get(item.origin):
            item = replace(item, marker=f"({item.marker}) and ({selector})" if item.marker else selector)
        spec.pip += _pip(spec, item, requested=True, is_a_freeze=is_a_freeze)
    for item in document.constraints:
        spec.constraints += _pip(spec, item, requested=False, is_a_freeze=True)
    for name, origin in spec.no_binary.items():
        if name == ":all:" or is_the_flavors(name):
            message = f"torch and its GPU libraries come only as wheels, so {name} cannot be compiled ({origin})"
            spec.refuse(message, "name just the packages to compile there")
    spec.torch += (pin for item in spec.pip for pin in torch_pins(item))
    _add_channel(spec, COMMUNITY, Origin(""))
    if not any(pin.name == "torch" and pin.requested for pin in spec.torch):
        spec.notes.append(
            Note("added", "torch", "no line of the spec asks for it, and every image has the flavor's torch")
        )
    return spec


def _replacement_of_pypi(document: Document, spec: Spec) -> Origin | None:
    """Return the line of a private index that takes PyPI's place, unless the file names PyPI too."""
    written = (each for each in (*document.addresses, *document.routes) if each.kind == "index" and not each.only)
    if any(_is_pypi(each.url) for each in written):
        return None
    kept = spec.of_kind("index", "links")
    return next((each.origin for each in kept if each.replaces_pypi and not (each.only or is_public(each.url))), None)


def _is_pypi(url: str) -> bool:
    host, own = urlsplit(url).hostname or "", urlsplit(default_pip_index()).hostname or ""
    return host in (own, own.replace(".", ".python.")) or matches("indexes.mirrors", host)


def _channel(spec: Spec, address: Address) -> str:
    """Add the channel to the spec if it is kept, and return what stands for it."""
    url = address.url.rstrip("/")
    for alias in (DEFAULT_CONDA_ALIAS, ALIAS):
        url = url.removeprefix(f"{alias}/")
    # A mirror's address ends in the channel's name; a label comes after it.
    name = url.partition("/label/")[0].rpartition("/")[2].lower()
    shown = f"channel {redact(url)}"
    if matches("channels.torch", name):
        spec.notes.append(Note("dropped", shown, _OWNS_TORCH, address.origin))
        return ""
    if matches("channels.defaults", name) and ("://" not in url or "/pkgs/" in url):
        if name != "nodefaults":
            why = f"{COMMUNITY} takes its place, and needs no terms of service accepted"
            spec.notes.append(Note("dropped", shown, why, address.origin))
        return ""
    if (url.lower() == name and "$" not in url) or (name == COMMUNITY and "/label/" not in url):
        url = name
    if not re.fullmatch(r"(https?|file)://\S+|\$\{\w+\}\S*|\w[\w./-]*", url):
        hint = "write a name such as bioconda, or a whole address"
        raise InputError(f"{redact(url)!r} is not a channel ({address.origin})", hint)
    _add_channel(spec, url, address.origin)
    return url


def _add_channel(spec: Spec, url: str, origin: Origin) -> None:
    if all(known.url != url for known in spec.of_kind("channel")):
        spec.addresses.append(Address("channel", url, origin))


def _index(spec: Spec, address: Address) -> None:
    shown = redact(address.url)
    try:
        parts = urlsplit(address.url)
    except ValueError as error:
        raise InputError(f"{shown} is not an address ({address.origin})", "correct it") from error
    host = parts.hostname or ""
    only_torch = bool(address.only) and set(address.only) <= set(CORE)
    if host.endswith("pytorch.org") or only_torch or re.search(r"torch_(stable|lts)|pytorch-wheels", parts.path):
        _hint(spec, parts.path, shown, address.origin)
        spec.notes.append(Note("dropped", shown, _OWNS_TORCH, address.origin))
    elif _is_pypi(address.url):
        why = "PyPI is used anyway, through the mirror in your own pip settings"
        spec.notes += [] if address.only else [Note("dropped", shown, why, address.origin)]
    elif all((known.url, known.only) != (address.url.rstrip("/"), address.only) for known in spec.addresses):
        if address.kind == "links" and _TORCH_SERIES.search(parts.path):
            _bind(spec, unquote(parts.path), shown, address.origin)
        # A page of links needs its closing slash: its links are relative to it.
        spec.addresses.append(replace(address, url=address.url.rstrip("/")) if address.kind == "index" else address)


def _conda(spec: Spec, item: CondaItem) -> None:
    def drop(why: str, what: str = item.name) -> None:
        spec.notes.append(Note("dropped", what, why, item.origin))

    core = next((name for name in CORE if matches(f"conda.{name}", item.name)), None)
    if core:
        _hint(spec, f"{item.name} {item.version} {item.build}", f"{item} {item.build}".strip(), item.origin)
        ranges = tuple(_without_tag(each) for each in pip_ranges(item))
        spec.torch.append(Pin(core, ranges, item.origin, item.marker, by_conda=True))
        if item.name != core or ranges != pip_ranges(item):
            what = f"{item.name} as {core}{' or '.join(ranges)}"
            spec.notes.append(Note("rewrote", what, _OWNS_TORCH, item.origin))
    elif item.name == "python":
        spec.python.append(python_pin(pip_ranges(item), item.origin))
    elif matches("conda.cuda_compiler", item.name) or (matches("conda.cuda_tools", item.name) and not spec.exported):
        _hint(spec, "cuda" + item.version.lstrip("=") if item.name.startswith("cuda") else "", str(item), item.origin)
        spec.cuda_tools.append(item)
    elif matches("conda.cuda", item.name):
        if item.name == "cpuonly" or item.build == "cpu":
            spec.hints.append(Hint("cpu", item.name, item.origin))
        elif item.name in ("cudatoolkit", "pytorch-cuda", "cuda-version"):
            _hint(spec, "cuda" + item.version.lstrip("="), str(item), item.origin)
        drop(_OWNS_TORCH if item.name in ("cpuonly", "pytorch-mutex", "libtorch") else _OWNS_CUDA)
    elif matches("conda.foreign", item.name):
        drop(_FOREIGN)
    elif spec.exported and item.version and item.origin.file != FILE_NAME and matches("conda.plumbing", item.name):
        drop(_EXPORT)
    else:
        channel = _channel(spec, Address("channel", item.channel, item.origin)) if item.channel else ""
        # A pattern such as *openmpi* is a choice; an exact build string is one channel's binary.
        chosen = item.build if "*" in item.build else ""
        if item.build != chosen:
            drop("each names one channel's binary", "build strings")
        spec.conda.append(replace(item, build=chosen, channel=channel, for_python=item.build.startswith("py")))


def _pip(spec: Spec, item: PipItem, *, requested: bool, is_a_freeze: bool) -> list[PipItem]:
    """Return what is left of the item for the pip side."""

    def note(action: Action, what: str, why: str) -> None:
        spec.notes.append(Note(action, what, why, item.origin))

    if not any(applies(item.marker, python, spec.platform) for python in _PYTHONS):
        note("dropped", item.name or redact(item.url), "its marker does not hold in the image")
        return []
    if item.name in RENAMED and not item.url:
        name = RENAMED[item.name]
        note("rewrote", f"{item.name} as {name}", "that is its name on PyPI")
        # The versions of the sklearn placeholder say nothing about scikit-learn's.
        item = replace(item, name=name, specifier="" if item.specifier.startswith("==0.0") else item.specifier)
    if item.name in CORE:
        _torch(spec, item, requested)
        return []
    if item.name == "python":
        spec.python.append(python_pin([item.specifier], item.origin))
        return []
    if item.name.startswith("nvidia-cuda-runtime"):
        _hint(spec, "cuda" + item.specifier.lstrip("="), item.name + item.specifier, item.origin)
    if _asks_for_a_gpu_library(item) and not is_a_freeze:
        if major := re.search(r"-(cu\d\d)$", item.name):
            spec.hints.append(Hint(major[1], item.name, item.origin, binding=True))
        spec.further_pip.append(item)
        return [item]
    for rule, why in (
        ("pip.cuda", _OWNS_CUDA),
        ("pip.foreign", _FOREIGN),
        ("pip.leftovers", "left over from the conda or system environment that was frozen"),
    ):
        if matches(rule, item.name):
            note("dropped", item.name, why)
            return []
    if item.editable:
        note("rewrote", f"-e {item.name or redact(item.url)}", "an image is read-only, so it is installed normally")
    wheel = wheel_identity(item.url)
    tag = (wheel[1] if wheel else item.specifier).partition("+")[2].partition(",")[0]
    if tag and not item.url and item.name in EXTENSIONS:
        _hint(spec, tag, str(item), item.origin)
        note("rewrote", f"{item} without +{tag}", "that tag names one variant's build")
        item = replace(item, specifier=_without_tag(item.specifier))
    elif tag and requested and all(applies(item.marker, python, spec.platform) for python in _PYTHONS):
        _bind(spec, tag, item.name + (f" {wheel[1]}" if wheel else item.specifier), item.origin)
    return [replace(item, editable=False)]


def _asks_for_a_gpu_library(item: PipItem) -> bool:
    """Return whether a person's line means more than the copy that torch brings anyway."""
    is_limited = bool(item.specifier or item.url) and item.name.startswith(("nvidia-", "cuda-"))
    return item.name == "triton" or (is_limited and matches("pip.cuda", item.name))


def drop_site_tags(spec: Spec, is_listed: Callable[[str, str], bool]) -> Spec:
    """Take tags such as +computecanada off the pins, unless an index that the spec names lists that very version.

    A site's tag is one that rules.toml lists, or one that torch has too. Any other marks a changed package.
    """
    notes = list(spec.notes)
    torch = [line.specifier for line in spec.lines if isinstance(line, PipItem) and line.name == "torch"]
    of_torch = {each.partition("+")[2].partition(".")[0] for each in torch}

    def plain(item: PipItem) -> PipItem:
        found = re.search(r"([^=,]+)\+([^,]+)", item.specifier)
        if not found or variant_in(found[2]) or (spec.of_kind("index", "links") and is_listed(item.name, found[0])):
            return item
        if (site := found[2].partition(".")[0]) not in of_torch and not matches("pip.site_tags", site):
            if item not in spec.pip:
                return item
            hint = f"add the index or the --find-links that has it; if the public release is meant, remove +{found[2]}"
            raise InputError(f"no index that the spec names has {item} ({item.origin})", hint)
        why = "that tag names one site's build, which no index here has"
        notes.append(Note("rewrote", f"{item} without +{found[2]}", why, item.origin))
        return replace(item, specifier=_without_tag(item.specifier))

    return replace(spec, pip=list(map(plain, spec.pip)), constraints=list(map(plain, spec.constraints)), notes=notes)


def _torch(spec: Spec, item: PipItem, requested: bool) -> None:
    wheel = wheel_identity(item.url)
    if item.url and not wheel:
        message = f"{item.name} cannot be built from {redact(item.url)}: the flavor supplies it ({item.origin})"
        raise InputError(message, f"pin a release instead, as in {item.name}==X.Y.Z")
    written = f"=={wheel[1]}" if wheel else item.specifier
    if item.url.startswith(".") and not variant_in(written):
        message = f"{item.name} cannot be taken from {item.url}: the flavor supplies it ({item.origin})"
        spec.refuse(message, f"if PyTorch's own build will do, write {item.name}{_without_tag(written)}")
    plain = _without_tag(written)
    if requested and not item.marker and re.fullmatch(r"==\d+(\.\d+)*", plain):
        _outrank_conda(spec, item.name, Version(plain[2:]))
    spec.torch.append(Pin(item.name, (plain,), item.origin, item.marker, requested, hashes=item.hashes))
    if wheel or plain != written:
        exact = requested and bool(re.fullmatch(r"==[\d.]+\+cu\d+", written))
        _hint(spec, f"{written.partition('+')[2]} {item.url}", item.name + written, item.origin, exact=exact)
        what = f"the {item.name} wheel" if wheel else item.name + written
        spec.notes.append(Note("rewrote", f"{what} as {item.name}{plain}", _OWNS_TORCH, item.origin))


def _outrank_conda(spec: Spec, name: str, version: Version) -> None:
    """Let pip's version of a package outrank conda's. An export lists both after pip has replaced conda's torch."""
    for pin in [pin for pin in spec.torch if pin.by_conda and pin.name == name and not pin.allows(version)]:
        spec.torch.remove(pin)
        what = f"conda's {name}{' or '.join(pin.ranges)}"
        spec.notes.append(Note("dropped", what, PIP_RUNS_LAST, pin.origin))


def _without_tag(specifier: str) -> str:
    # Vendors and nightly builds number theirs 0.15.2a0, 2.3.0a0+hash or 2.3.0.dev20240101+cu121.
    plain = re.sub(r"(a0|\.dev\d+)?\+[^,]*|a0(?![^,])", "", specifier)
    return str(SpecifierSet(re.sub(r"===(?=[\d.]+(,|$))", "==", plain)))


def variant_in(text: str) -> str | None:
    """Return the variant that a version tag, build string or address names."""
    # flash-attn and its kin publish one wheel for all of a major version, whatever minor one the tag has.
    found = _VARIANT.search(re.sub(r"(cu1\d)\d(?=torch[\d.]+cxx)", r"\1", text.lower()))
    if not found:
        return None
    return found[4] or found[5] or f"cu{found[1] or found[2] + found[3]}"


def _hint(spec: Spec, text: str, what: str, origin: Origin, *, exact: bool = False) -> None:
    if variant := variant_in(text):
        spec.hints.append(Hint(variant, what, origin, exact=exact))


def _bind(spec: Spec, text: str, what: str, origin: Origin) -> None:
    """Record that something is compiled for one variant, and perhaps for one torch series."""
    if variant := variant_in(text):
        spec.hints.append(Hint(variant, what, origin, binding=True))
    if found := _TORCH_SERIES.search(text):
        series = f"=={found[1] or found[3]}.{found[2] or found[4]}.*"
        spec.torch.append(Pin("torch", (series,), origin, requested=False))
