"""The commands `inspect` and `verify`."""

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_json, show_result
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, Mismatch

_MOST_SHOWN = 50


@command(
    "image",
    packages="List every package.",
    sbom="Print its bill of materials, as CycloneDX JSON.",
    gpu_code="List the GPUs that each package's libraries hold code for.",
)
def inspect(
    project: Project, image: str, packages: bool = False, sbom: bool = False, json: bool = False, gpu_code: bool = False
) -> None:
    """Show what an image holds, without running it.

    torchkiln inspect cu121 --packages
    """
    from torchkiln.cli.views import listings
    from torchkiln.image.sbom import SBOM_FILE
    from torchkiln.image.store import find_image

    found = find_image(project, image)
    label = project.label(found.path)
    if not found.manifest:
        raise InputError(
            f"{label} has no torchkiln manifest, or is cut short", "`apptainer inspect` reads other images"
        )
    if gpu_code and "gpu_code" in found.manifest.absent_fields:
        raise InputError(f"{label} is from before GPU code was recorded", found.manifest.rebuild_command)
    if sbom:
        print(found.read_record(SBOM_FILE).decode(), end="")
    elif json:
        show_json(
            found.manifest.model_dump(mode="json", exclude=found.manifest.absent_fields)
            | {"path": label, "bytes": found.size}
        )
    elif gpu_code:
        listings.show_gpu_code(found.manifest)
    else:
        listings.show_manifest(label, found.size, found.manifest, packages=packages)


@command(
    "image",
    offline="Use only the cache's downloads.",
    trust="Let someone else's image choose the Python that runs here, and read your variables.",
)
def verify(project: Project, image: str, offline: bool = False, json: bool = False, trust: bool = False) -> None:
    """Check an image against the locks inside it: byte for byte where that can be done, or else file by file.

    torchkiln verify cu121
    """
    from torchkiln.image.store import find_image, resolve_store_path
    from torchkiln.image.verify.verdict import verify

    found = find_image(project, image)
    verdict = verify(project, found, offline=offline, trust=trust)
    for caution in verdict.cautions:
        project.reporter.note(caution)
    lines = verdict.differences[:_MOST_SHOWN]
    if len(verdict.differences) > _MOST_SHOWN:
        lines.append(f"and {len(verdict.differences) - _MOST_SHOWN} more; --json lists all")
    how = f"compared by its {verdict.method}"
    if verdict.same:
        digest = f" (unsigned, its sha256 is {verdict.sha256})" if verdict.method == "bytes" else ""
        lines.append(f"{verdict.path} is what its locks give, {how}{digest}")
    show_result(json, verdict.model_dump(mode="json"), "\n".join(lines))
    if not verdict.same:
        remedy = f"delete {project.label(resolve_store_path(project, found))}, and build again"
        raise Mismatch(
            f"{verdict.path} differs from what its locks give, {how}",
            f"it was changed or damaged after it was built; {remedy}",
        )
