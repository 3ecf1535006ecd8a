"""Placing the spec's packages on the conda side or the pip side, and moving them when a solver objects."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import rattler
from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln.catalog.flavors import CORE
from torchkiln.conda.channels import Channels
from torchkiln.lock.solve.cuda_tools import cuda_tools_for
from torchkiln.lock.solve.package_rules import (
    with_known_limits,
    with_libraries,
    with_missing_triton,
    with_system_packages,
)
from torchkiln.lock.solve.partition import Partition, as_pip
from torchkiln.lock.torch.candidates import CandidateSet, wanted
from torchkiln.net.urls import redact, strip_credentials
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.model import CondaItem, Note, PipItem, Spec, applies
from torchkiln.spec.rewrite import COMMUNITY, PIP_RUNS_LAST
from torchkiln.spec.rules import is_public, matches, pypi_name
from torchkiln.system.errors import InputError, Unsatisfiable

_SECOND_TORCH = "to the pip side, since conda's would bring a second torch"
_NOT_ON_CONDA = "to the pip side at the same version, which the channels lack for this Python"
_CONFLICT = "to the pip side at the same versions, since conda cannot install them together"


def first_partition(
    spec: Spec,
    choice: CandidateSet,
    channels: Channels,
    pip_has: Callable[[PipItem], bool],
    own_index_has: Callable[[str], bool] = lambda name: False,
) -> Partition:
    """Return where the spec's packages go before anything is solved."""
    records = channels.records(["python", *(item.name for item in spec.conda)])
    python, python_spec, notes = _choose_python(spec, choice.python, records["python"])
    conda = tuple(item for item in spec.conda if applies(item.marker, choice.python, spec.platform))
    partition = Partition(
        spec,
        choice,
        channels,
        pip_has,
        own_index_has,
        python,
        python_spec,
        family=frozenset(wanted(spec, choice.python)),
        conda=conda,
        pip=tuple(item for item in spec.pip if applies(item.marker, choice.python, spec.platform)),
        constraints=tuple(i for i in spec.constraints if applies(i.marker, choice.python, spec.platform) and not i.url),
        is_rearranged=spec.exported,
        notes=(*notes, *(each.note for each in spec.additions if each.kind == "step" or each.name in CORE)),
    )
    for item in conda:
        partition = _placing(partition, item)
    tools, said = cuda_tools_for(spec, choice.torch, channels)
    caps = (("cuda-version", f"{choice.torch.variant.cuda}.*"),) if tools else ()
    partition = partition.changed(*said, libraries=tuple(map(Requirement, tools)), caps=caps)
    partition = with_missing_triton(with_known_limits(partition, {"torch": str(choice.torch.release)}))
    return with_libraries(with_system_packages(partition), {item.name: "" for item in partition.pip})


def without_second_torch(partition: Partition, names: Collection[str]) -> Partition:
    return _moving(partition, [item for item in partition.conda if item.name in names], _SECOND_TORCH)


def without_exported_pins(partition: Partition, names: Collection[str]) -> Partition:
    """Return the partition without those pins of a conda export that have moved to pip and have these names."""
    exported = {item.origin for item in partition.spec.conda if partition.spec.exported}
    clashing = [item for item in partition.pip if item.name in names and item.origin in exported]
    why = f"the wheel of torch {partition.choice.torch.release} needs another version than conda's torch did"
    notes = (Note("dropped", f"the pin {item}", why, item.origin) for item in clashing)
    return partition.changed(*notes, pip=tuple(item for item in partition.pip if item not in clashing))


def relaxed(partition: Partition, *, always: bool = False) -> Partition:
    """Return the partition that gives pip what it has wheels of, or else that drops an export's conda pins.

    A conda side that is still as a person wrote it stays as it is, unless `always` is set.
    """
    candidates = partition.conda if always or partition.is_rearranged else ()
    candidates = tuple(item for item in candidates if not _private_channel(partition, item))
    if movable := [item for item in candidates if partition.is_python(item) and partition.pip_has(as_pip(item))]:
        return replace(_moving(partition, movable, _CONFLICT), caps=())
    pinned = [item for item in partition.conda if item.version and partition.spec.exported]
    why = "the export's programs conflict on these channels"
    loose = tuple(replace(item, version="", build="") if item in pinned else item for item in partition.conda)
    return partition.changed(*(Note("dropped", f"the pin {item}", why, item.origin) for item in pinned), conda=loose)


def with_wheels_for(partition: Partition, names: Collection[str]) -> Partition:
    """Return the partition in which pip supplies those of the spec's exact pins that conda cannot meet.

    conda's torchvision brings in Pillow, of which the channel lacks some releases and has others for an older libjpeg.
    """
    on_conda = {item.name for item in partition.conda}
    pinned = [item for item in partition.pip if item.name in names and re.fullmatch(r"==[\d.]+", item.specifier)]
    capped = {name for name, _ in partition.caps} - on_conda if partition.conda_owns_torch else set()
    items = [item for item in pinned if item.name in capped and partition.pip_has(item)]
    replaced = {item.name: item.specifier.removeprefix("==") for item in items}
    why = "as a wheel, since conda has no build of that version that goes with its torch"
    return partition.changed(
        *(Note("chose", str(item), why, item.origin) for item in items),
        caps=tuple(cap for cap in partition.caps if cap[0] not in replaced),
        replaced=(*partition.replaced, *replaced.items()),
    )


def _placing(partition: Partition, item: CondaItem) -> Partition:
    """Return the partition with one of the spec's conda items on the side where it can be had."""
    available, others = bool(partition.usable(item)), tuple(each for each in partition.conda if each is not item)
    pins = (each for each in partition.spec.pip if (each.specifier or each.url) and each.name == pypi_name(item.name))
    if item.channel not in ("", COMMUNITY) and not partition.spec.exported:
        listed, prefix = partition.usable(item) or partition.records(item), partition.channels.address_of(item.channel)
        if not any(strip_credentials(record.url).startswith(prefix) for record in listed):
            message = f"{item} is to come from {redact(item.channel)}, which does not have it ({item.origin})"
            raise Unsatisfiable(message, "correct the channel or the version, or leave the channel out")
    if matches("conda.need_torch", item.name) and not (partition.conda_owns_torch and available):
        return _moving(partition, [item], _NOT_ON_CONDA if partition.conda_owns_torch else _SECOND_TORCH)
    if any(pin in partition.pip for pin in pins) and partition.is_python(item):
        return partition.changed(Note("dropped", f"conda's {item.name}", PIP_RUNS_LAST, item.origin), conda=others)
    if available:
        return partition
    if partition.is_python(item):
        return _moving(partition, [item], _NOT_ON_CONDA)
    if partition.spec.exported and item.origin.file != FILE_NAME:
        why = "a part of the export that the channels lack"
        return partition.changed(Note("dropped", str(item), why, item.origin), conda=others)
    raise _not_listed(item, partition.records(item))


def _private_channel(partition: Partition, item: CondaItem) -> str:
    """Return the private channel that has this package, if pip would take a public namesake in its place."""
    private = (each.url for each in partition.spec.of_kind("channel") if re.search(r"://|^\$", each.url))
    for url in (url for url in private if not is_public(url)):
        prefix = partition.channels.address_of(url)
        if any(strip_credentials(record.url).startswith(prefix) for record in partition.records(item)):
            return "" if partition.own_index_has(pypi_name(item.name)) else url
    return ""


def _moving(partition: Partition, items: Sequence[CondaItem], why: str) -> Partition:
    for item in items:
        if channel := _private_channel(partition, item):
            message = f"{item} ({item.origin}) is in {redact(channel)}, and would have to move {why}"
            raise Unsatisfiable(message, "pin a version that fits; if PyPI's package is meant, list it under `pip:`")
    moved = [(item, as_pip(item)) for item in items]
    notes = (Note("moved", a.name if a.name == b.name else f"{a.name} as {b.name}", why, a.origin) for a, b in moved)
    conda = tuple(item for item in partition.conda if not any(item is each for each in items))
    return partition.changed(*notes, conda=conda, pip=(*partition.pip, *(b for _, b in moved)), is_rearranged=True)


def _choose_python(
    spec: Spec, series: str, records: Sequence[rattler.RepoDataRecord]
) -> tuple[str, str, tuple[Note, ...]]:
    """Return the release that conda will probably take, the spec for it, and a note if the pin cannot be kept."""
    texts = {str(record.version) for record in records}
    listed = sorted(Version(text) for text in texts if text.removeprefix(f"{series}.").isdigit())
    if not listed:
        raise Unsatisfiable(f"the conda channels have no Python {series}", "pin another Python")
    allowed = [version for version in listed if all(pin.allows(version) for pin in spec.python)]
    if allowed:
        return str(allowed[-1]), f"python {series}.*" if allowed == listed else f"python =={allowed[-1]}", ()
    pin, why = spec.python[0], "the conda channels lack that patch release"
    note = Note("rewrote", f"python{pin.ranges[0]} as {series}.*", why, pin.origin)
    return str(listed[-1]), f"python {series}.*", (note,)


def _not_listed(item: CondaItem, records: Sequence[rattler.RepoDataRecord]) -> InputError:
    if not records:
        hint = "check the name; add its channel, or move it under `- pip:` if it is on PyPI"
        return InputError(f"no conda channel has {item.name} ({item.origin})", hint)
    versions = dict.fromkeys(str(version) for version in sorted(record.version for record in records))
    return Unsatisfiable(
        f"no conda channel has {item} ({item.origin})", f"the newest are {', '.join(list(versions)[-6:])}"
    )
