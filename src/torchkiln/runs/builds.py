"""Storing what a run's image is built from, and finding or building that image again."""

from dataclasses import replace
from pathlib import Path

from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS, Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import open_image, resolve_store_path, store_path
from torchkiln.project.model import Project
from torchkiln.runs.digests import combined, file_digests
from torchkiln.runs.record import Build, Tree
from torchkiln.runs.store import Run, Store
from torchkiln.system.errors import InputError, KilnError
from torchkiln.system.files import BUILD_FILES, ignore_in_git, write_atomic
from torchkiln.system.records import parse_record

_MANIFEST = f"{RECORDS}/{MANIFEST_FILE}"


def store_build(project: Project, store: Store, image: Image) -> Build:
    """Return the record of an image. Its lock is read from the image itself, once for each build."""
    path = resolve_store_path(project, image)
    place = project.place(path)
    if not image.manifest:
        return Build(path=place, sha256=combined(file_digests(project, path)) if path.is_file() else None)
    known = store.folder / "builds" / image.manifest.id
    try:
        if not (known.exists() and store.object_path(known.read_text().strip()).is_file()):
            files = {
                name: store.put(content) for name, content in sorted(_recipe(project, image, image.manifest).items())
            }
            write_atomic(known, f"{store.put_tree(Tree(files=files))}\n")
    except KilnError as error:
        project.reporter.warn(f"the record lacks the image's lock, so keep {project.label(path)}: {error.message}")
        return Build(path=place, id=image.manifest.id)
    return Build(path=place, id=image.manifest.id, tree=known.read_text().strip())


def _recipe(project: Project, image: Image, manifest: Manifest) -> dict[str, bytes]:
    """Return the files from which an image can be built again, by their paths in it."""
    from torchkiln.image.verify.inputs import RecordedInputs  # slow to import

    with project.cache.scratch() as work:
        files = {file.path: file for file in image.some_files(project, work, [RECORDS])}
        wanted = [_MANIFEST, *RecordedInputs(manifest, files).paths]
        if elsewhere := [path for path in wanted if path not in files]:
            files |= {file.path: file for file in image.some_files(project, work, elsewhere)}
        return {path: files[path].read() for path in wanted if path in files}


def manifest_of(run: Run) -> Manifest | None:
    digest = run.store.tree(run.record.image.tree).files.get(_MANIFEST)
    return parse_record(Manifest, run.store.get(digest), "the image's manifest", "restore it") if digest else None


def image_of(project: Project, run: Run) -> Image:
    """Open the run's image, having built it again if it is gone."""
    build, manifest = run.record.image, manifest_of(run)
    places = [project.root / build.path]
    if manifest:
        places.append(store_path(project.settings.out_dir, manifest.name, manifest.kind, manifest.id))
    for image in (open_image(path) for path in places if path.exists()):
        if image.is_whole and image.manifest and image.manifest.id == build.id:
            return image
        if build.sha256 and combined(file_digests(project, image.path)) == build.sha256:
            return image
    if not manifest:
        message = f"{build.path} is gone or has changed, and the record cannot build it again"
        raise InputError(message, "put the image that the run used back there")
    project.reporter.note(f"build {build.id} is gone, so it is built again from the recorded lock")
    return _rebuild(project, run, manifest)


def _rebuild(project: Project, run: Run, manifest: Manifest) -> Image:
    from torchkiln.image.assemble import build_image  # slow to import
    from torchkiln.image.base.custom import find_base
    from torchkiln.image.compile.host import find_site_compiler
    from torchkiln.image.verify.inputs import RecordedInputs
    from torchkiln.lock.builds.solver import builds_of

    stored = run.store.tree(run.record.image.tree).files
    files = {name: File(name, 0o644).with_content(run.store.get(digest)) for name, digest in stored.items()}
    plan = RecordedInputs(manifest, files).plan(project, f"run {run.id}", offline=False)
    for_lock = project.for_platform(plan.lock.platform)
    if manifest.base:
        plan = replace(plan, base=find_base(for_lock, manifest.base, plan.lock.record.bases, {}, frozen=True))
    if plan.lock.sources:
        tools = builds_of(for_lock, plan.lock, offline=False)
        plan = replace(plan, builds=tools, site_compiler=find_site_compiler(plan.lock, tools))
    if plan.inputs.id != manifest.id:
        project.reporter.warn("the new image has the recorded packages, and other bytes: an input of the build differs")
    with project.cache.shared_lock():
        ignore_in_git(plan.out_dir, BUILD_FILES)
        build_image(project, plan, offline=False)
    return plan.output.open(plan.path)


def builds_in_records(folder: Path) -> set[str]:
    """Return the ids of the builds that recorded runs have used."""
    return {path.name for path in folder.glob("builds/*")}
