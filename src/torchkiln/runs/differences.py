"""What differs between the records of two runs."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from difflib import unified_diff

from torchkiln.runs.builds import manifest_of
from torchkiln.runs.store import Run

_DIGEST_SHOWN = 12


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    a: str | None
    b: str | None
    """A side that lacks the thing has None."""

    @property
    def change(self) -> str:
        sides = ("(none)" if side is None else side for side in (self.a, self.b))
        is_digest = self.kind in ("code", "inputs", "outputs", "models")
        return " -> ".join(side[:_DIGEST_SHOWN] if is_digest else side for side in sides)


def _code(run: Run) -> Mapping[str, str]:
    tree = run.store.tree(run.record.code.tree)
    deleted = dict.fromkeys(tree.deleted, "deleted")
    return {"(commit)": run.record.code.commit or ""} | tree.files | tree.withheld | deleted


def _packages(run: Run) -> Mapping[str, str]:
    manifest, image = manifest_of(run), run.record.image
    extras = {package.name: package.version for package in run.record.extras}
    return {"(build)": image.id or image.sha256 or image.path} | (manifest.packages if manifest else {}) | extras


def _arguments(run: Run) -> Mapping[str, str]:
    return {"command": shlex.join(run.command), "folder": run.record.workdir}


def _variables(run: Run) -> Mapping[str, str]:
    return {name: value for name, value in run.variables.items() if name != "OMP_NUM_THREADS"}  # see `hardware`


def _resources(run: Run) -> Mapping[str, str]:
    options = run.record.resources.options if run.record.resources else ()
    return {name: value or "given" for name, value in options}


FACTS: dict[str, Callable[[Run], Mapping[str, str]]] = {
    "code": _code,
    "packages": _packages,
    "arguments": _arguments,
    "variables": _variables,
    "inputs": lambda run: run.inputs,
    "models": lambda run: {each.name: each.commit for each in run.models},
    "resources": _resources,
    "hardware": lambda run: run.hardware,
    "outputs": lambda run: run.outputs,
}


def differences(first: Run, second: Run, kinds: tuple[str, ...] = tuple(FACTS)) -> Iterator[Difference]:
    for kind in kinds:
        a, b = FACTS[kind](first), FACTS[kind](second)
        for name in sorted(a.keys() | b.keys()):
            if (a.get(name) or None) != (b.get(name) or None):
                yield Difference(kind, name, a.get(name) or None, b.get(name) or None)


def changed_lines(first: Run, second: Run, name: str) -> list[str]:
    """Return the lines in which two runs' copies of a text file differ, as diff prints them."""
    digests = [run.store.tree(run.record.code.tree).files.get(name) for run in (first, second)]
    contents = [run.store.get(digest) for run, digest in zip((first, second), digests, strict=True) if digest]
    if len(contents) < 2 or any(b"\0" in content for content in contents):
        return []
    a, b = (content.decode(errors="replace").splitlines() for content in contents)
    return list(unified_diff(a, b, n=0, lineterm=""))[2:]


def likely_causes(original: Run, replay: Run) -> Iterator[str]:
    """Yield what the two records show that could make a replay come out differently."""
    titles = {"cpu": "the CPU", "gpu": "the GPU", "driver": "the driver", "threads": "the number of threads"}
    for each in differences(original, replay, ("hardware", "variables")):
        if title := titles.get(each.name) if each.kind == "hardware" else each.name:
            yield f"{title} differs: {each.change}"
    if (found := original.outcome.last("found")) not in ("", "0", replay.outcome.last("found")):
        yield f"the run found {found} file(s) among its outputs when it started, and may have gone on from them"
    if len(original.outcome.facts.get("started", ())) > 1:
        yield "the job was requeued, and went on from what it had saved"
    if original.outcome.exit_code is None:
        yield f"the run was stopped before its end: {original.outcome.state}"
