"""What an image was built from, as read from the image itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from torchkiln.image.base.custom import Base
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import RECORDS, Manifest
from torchkiln.image.packages.shipped import BASE_LOCK, belongs_in, read_folder, shipped_files
from torchkiln.image.plan import INPUTS_FILE, BuildInputs, BuildPlan, compressor_of
from torchkiln.image.store import OUTPUTS
from torchkiln.lock.store import FILES, parse_lock
from torchkiln.project.model import Project
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.files import fingerprint, sha256
from torchkiln.system.records import parse_record

INPUTS_PATH = f"{RECORDS}/{INPUTS_FILE}"
_LOCK = f"{RECORDS}/lock"
# The first release did not record its inputs, so they are kept here.
_FIRST_RELEASE = CONTAINERS / "first-release"


@dataclass
class RecordedInputs:
    manifest: Manifest
    files: Mapping[str, File]

    def __post_init__(self) -> None:
        self.inputs: BuildInputs | None = None
        self._known = shipped_files()
        if INPUTS_PATH in self.files:
            self.inputs = parse_record(BuildInputs, self._read(INPUTS_PATH), f"/{INPUTS_PATH}", "build the image again")
            self._digests = self.inputs.files
            return
        self._release = json.loads((_FIRST_RELEASE / "inputs.json").read_bytes())
        self._known |= read_folder(_FIRST_RELEASE / "base", BASE_LOCK)
        manifest = self.manifest
        self._digests = {
            path: digest
            for path, digest in self._release["files"].items()
            if belongs_in(path, OUTPUTS[manifest.kind], builtin_base=not manifest.base)
        }

    def altered_files(self) -> list[str]:
        """Return those of torchkiln's own files and of the lock's that lack the recorded sha256."""
        return [path for path, digest in self._digests.items() if sha256([self._read(path)]) != digest]

    @property
    def paths(self) -> list[str]:
        """Return the paths of the image's files that `plan` reads."""
        return [INPUTS_PATH, *(f"{_LOCK}/{name}" for name in FILES), *self._digests]

    def unusable_files(self) -> list[str]:
        """Return the altered files without which the image cannot be made again."""
        if self.inputs and self.inputs.id != self.manifest.id:
            return [INPUTS_PATH]
        if not self.inputs and not self._has_first_release_id():
            return [_LOCK]
        return [path for path in self.altered_files() if path.startswith((_LOCK, BASE_LOCK))]

    def plan(self, project: Project, label: str, *, offline: bool) -> BuildPlan:
        manifest = self.manifest
        shipped = {} if self.inputs else read_folder(_FIRST_RELEASE / "base", BASE_LOCK)
        for path, digest in self._digests.items():
            ours = self._known.get(path, b"")
            if not path.startswith(_LOCK):
                shipped[path] = ours if sha256([ours]) == digest else self._read(path)
        return BuildPlan(
            name=manifest.name,
            lock=parse_lock(self._lock_texts(), f"{label}:lock"),
            output=OUTPUTS[manifest.kind],
            out_dir=project.settings.out_dir,
            compress=manifest.compress or "zstd",
            compressor=compressor_of(project, manifest.compress or "zstd", offline=offline),
            compiler=manifest.compiler,
            base=Base(manifest.base, "") if manifest.base else None,
            build_variables=manifest.build_variables,
            gpu_arch=manifest.gpu_arch,
            project=manifest.project,
            version=manifest.torchkiln,
            shipped=shipped,
        )

    def _has_first_release_id(self) -> bool:
        manifest = self.manifest
        if manifest.base or not OUTPUTS[manifest.kind].has_base:  # its id holds something that was not recorded
            return True
        options = [manifest.compress, manifest.compiler]
        parts = [manifest.name, self._lock_texts(), manifest.kind, options, None, None, self._release["code"]]
        return fingerprint(parts).startswith(manifest.id)

    def _lock_texts(self) -> dict[str, str]:
        return {name: self._read(f"{_LOCK}/{name}").decode(errors="replace") for name in FILES}

    def _read(self, path: str) -> bytes:
        return self.files[path].read() if path in self.files else b""
