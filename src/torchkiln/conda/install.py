"""Installing locked conda packages, for a prefix that need not be the folder they are put in."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path

import rattler

from torchkiln.conda.lockfile import ALIAS, CondaPackage
from torchkiln.errors import ToolFailed
from torchkiln.net.downloads import Artifact
from torchkiln.net.urls import expand
from torchkiln.project import Project
from torchkiln.reporter import Bar

# What the installer records about this machine.
_LOCAL_FIELDS = ("extracted_package_dir", "package_tarball_full_path", "link")


def conda_address(project: Project, url: str) -> str:
    return expand(url.replace(ALIAS, project.mirrors.conda_alias))


def conda_artifact(project: Project, package: CondaPackage) -> Artifact:
    return Artifact(package.filename, package.sha256, lambda: conda_address(project, package.url), str(package.origin))


def install_conda(
    archives: Sequence[tuple[CondaPackage, Path]], folder: Path, prefix: Path, work: Path, bar: Bar
) -> None:
    """Unpack into `folder`, writing `prefix` into the files. The bar advances by each archive's size."""

    sizes = {package.name: path.stat().st_size for package, path in archives}

    async def install() -> None:
        records = await asyncio.gather(*(rattler.RepoDataRecord.from_package_archive(p) for _, p in archives))
        await rattler.install(
            records,
            folder,
            # Unpacked afresh from the verified archives, so no shared file can be stale or edited.
            cache_dir=work,
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            reporter=_Progress(bar, sizes),  # type: ignore[abstract]  # the other callbacks do nothing
        )

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's exceptions share no base class
        hint = "if the disk is full, TORCHKILN_CACHE moves the working space"
        raise ToolFailed("installing the conda packages failed", hint, str(error)) from error
    for package, _ in archives:
        _forget_this_machine(folder, package)


def _forget_this_machine(folder: Path, package: CondaPackage) -> None:
    path = folder / "conda-meta" / f"{package.name}-{package.version}-{package.build}.json"
    record = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _LOCAL_FIELDS}
    record |= {"url": package.url, "channel": package.url.rsplit("/", 2)[0].removeprefix(f"{ALIAS}/")}
    path.write_text(json.dumps(record, sort_keys=True))


class _Progress(rattler.InstallerReporter):
    def __init__(self, bar: Bar, sizes: dict[str, int]) -> None:
        self.bar = bar
        self.sizes = sizes

    def on_link_start(self, operation: int, package_name: str) -> int:
        self.bar.advance(self.sizes.get(package_name, 0))
        return operation
