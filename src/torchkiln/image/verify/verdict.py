"""Assembling an image again from its own inputs, and judging the original by that."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from torchkiln.image.assemble import assemble
from torchkiln.image.assembly import Assembly
from torchkiln.image.formats import sif
from torchkiln.image.formats.oci_archive import read_archive
from torchkiln.image.manifest import ENVIRONMENT
from torchkiln.image.outputs.image import Image
from torchkiln.image.packages.relocation import relocate
from torchkiln.image.packages.shipped import BASE_LOCK
from torchkiln.image.plan import BuildPlan
from torchkiln.image.store import OUTPUTS, resolve_store_path
from torchkiln.image.verify.comparison import compare_files
from torchkiln.image.verify.inputs import INPUTS_PATH, RecordedInputs
from torchkiln.image.verify.trust import require_trust
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint, sha256_file
from torchkiln.system.records import Record

_TITLES = {"sif": "SIF", "oci": "archive"}
_BYTECODE = r".*/__pycache__(/[^/]+\.pyc)?"
_MADE_BY_DOCKER = r"\.dockerenv|dev/.*|etc/(hostname|hosts|mtab|resolv\.conf)"
_INSTALLERS_RECORDS = r".*/(conda-meta/.*|__clobbers__.*|RECORD)|\.singularity\.d/(labels\.json|Singularity)"


class Verdict(Record):
    path: str
    same: bool
    method: Literal["bytes", "files"] = "files"
    sha256: str | None = None
    """A file that was compared by its bytes has this sha256 when it is unsigned. Any other has its own here."""
    differences: list[str]
    cautions: list[str]
    """These say what could not be checked."""


def verify(project: Project, image: Image, *, offline: bool, trust: bool) -> Verdict:
    label, manifest = project.label(image.path), image.manifest
    if not manifest or manifest.kind not in OUTPUTS:
        raise InputError(f"{label} is not a whole image that torchkiln built", "only those can be verified")
    with project.cache.shared_lock(), project.cache.scratch() as work, project.cache.scratch() as unpacked:
        with project.reporter.stage("Reading the image"):
            files = {file.path: file for file in image.files(project, unpacked, offline=offline)}
        recorded = RecordedInputs(manifest, files)
        if unusable := [f"/{path} differs" for path in recorded.unusable_files()]:
            caution = "the packages were not checked, since this is not the lock that the image was built from"
            return Verdict(path=label, same=False, differences=unusable, cautions=[caution])
        plan = recorded.plan(project, label, offline=offline)
        if not trust:
            require_trust(project, plan, label)
        assembly = assemble(project, plan, work.resolve(), offline=offline, cached=False, redo=manifest)
        again = None
        if image.is_one_file:
            image.write(project, assembly, again := work / "again")
        with project.reporter.stage("Comparing"):
            return _judge(project, image, recorded, plan, assembly, again)


def _judge(
    project: Project, image: Image, recorded: RecordedInputs, plan: BuildPlan, assembly: Assembly, again: Path | None
) -> Verdict:
    from_source = [package.name for package in plan.lock.record.pip if package.from_source]
    by_bytes = bool(again) and plan.inputs == recorded.inputs and not from_source
    objects = _differing_objects(image, again, plan) if again else []
    exempt = {} if by_bytes else dict(_exemptions(plan, recorded))
    differences = []
    if sif.FILE_SYSTEM in objects or not by_bytes:
        files = list(assembly.tree.files("" if image.has_base else ENVIRONMENT))
        expected = files if image.has_base else relocate(files, resolve_store_path(project, image))
        found = compare_files(recorded.files, expected, plan.lock, relocated=not image.has_base)
        found = {path: how for path, how in found.items() if not re.fullmatch("|".join(exempt), path)}
        altered = [path for path in recorded.altered_files() if not re.fullmatch(_MADE_BY_DOCKER, path)]
        differences = [f"/{path} {how}" for path, how in sorted((dict.fromkeys(altered, "differs") | found).items())]
    if differences or not by_bytes:
        objects = [name for name in objects if name != sif.FILE_SYSTEM]
    cautions = [f"{name} was built from source, so it was compared with its own RECORD" for name in from_source]
    return Verdict(
        path=project.label(image.path),
        same=not (differences or objects),
        method="bytes" if by_bytes else "files",
        sha256=sha256_file(again if by_bytes else image.path) if again else None,
        differences=differences + [f"the {_TITLES.get(image.kind, 'file')}'s {name} differs" for name in objects],
        cautions=[*filter(None, exempt.values()), *cautions],
    )


def _differing_objects(image: Image, again: Path, plan: BuildPlan) -> list[str]:
    theirs, ours = (_object_digests(image.kind, path) for path in (image.path, again))
    unknown = [sif.INSPECT_METADATA] if plan.base else []  # it repeats the base's scripts
    return [name for name in theirs | ours if theirs.get(name) != ours.get(name) and name not in unknown]


def _object_digests(kind: str, path: Path) -> dict[str, str]:
    if kind == "sif":
        return sif.object_digests(path)
    digests = {sif.FILE_SYSTEM: sha256_file(path)}
    if kind == "oci":  # its variables and its entry point are in no file
        digests["configuration"] = fingerprint(json.loads(read_archive(path).config.file.read()).get("config"))
    return digests


def _exemptions(plan: BuildPlan, recorded: RecordedInputs) -> Iterator[tuple[str, str]]:
    """Yield the paths that a comparison of files must pass over, each with what the user is to know of that."""
    yield INPUTS_PATH, ""  # the build's id vouches for it
    if plan.base:
        yield f"(?!{ENVIRONMENT}/).*", f"the base, {plan.base.label}, was not checked: no lock lists its files"
    if plan.output.kind == "docker":
        yield _MADE_BY_DOCKER, "Docker replaces /etc/hosts and /etc/resolv.conf, so they were not checked"
    if not recorded.inputs:
        yield f"{BASE_LOCK}.*", ""
    if not recorded.inputs and not plan.output.keeps_compression:
        reason = "the first release installed this output in another way"
        yield f"{_BYTECODE}|{_INSTALLERS_RECORDS}", f"bytecode and the installers' records were not checked: {reason}"
    elif not plan.output.has_base:
        yield _BYTECODE, "bytecode was not checked: Python writes it as it runs"
