"""The questions that several rules ask of the facts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .. import hardware
from ..facts import describe_build, numbers


@dataclass(frozen=True)
class Finding:
    id: str
    level: str
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Case:
    facts: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        """Return a fact, or None if the child ended before it told that one."""
        return self.facts.get(key)

    @property
    def torch(self) -> str:
        return describe_build(self["torch"])

    @property
    def vendor(self) -> str | None:
        """Return the GPU vendor that torch was built for."""
        return "AMD" if self["torch"]["hip"] else "NVIDIA" if self["torch"]["cuda"] else None

    @property
    def present(self) -> dict[str, int]:
        """How many GPUs of each vendor this process may use, before any mask."""
        nvidia = len(self["nvidia"]["gpus"]) or self["nvidia"]["device_files"]
        return {name: n for name, n in (("NVIDIA", nvidia), ("AMD", len(self["amd"]["gpus"]))) if n}

    @property
    def allocated(self) -> int:
        return int(self["job"]["gpus"]) if self["job"] else 0

    @property
    def gpu_asked(self) -> bool:
        return bool(self["asked"].startswith(("cuda", "rocm")))

    @property
    def gpu_expected(self) -> bool:
        """Return whether a GPU should be usable. A job that asked for none expects none, whatever its node has."""
        ours = self.allocated or (self.present and (not self["job"] or self["job"]["whole_node"]))
        return self.gpu_asked or (self["asked"] == "auto" and bool(ours))

    @property
    def severity(self) -> str:
        """Return the level of a finding that there is no GPU."""
        return "error" if self.gpu_expected else "warning"

    @property
    def driver_cuda(self) -> int | None:
        """Return the newest major version of CUDA that the driver runs, from its library if possible."""
        level = (self["libcuda"] or {}).get("cuda")
        driver = self["nvidia"]["driver"]
        return numbers(level)[0] if level else hardware.newest_cuda(driver) if driver else None

    def architectures(self, vendor: str) -> list[str]:
        listed = self["amd"]["gpus"] if vendor == "AMD" else [each["architecture"] for each in self["nvidia"]["gpus"]]
        seen = [each["architecture"] for each in self["devices"] or ()] if vendor == self.vendor else []
        return sorted(set(filter(None, seen)) or set(filter(None, listed)))

    def better_build(self, vendor: str) -> str:
        """Return the command that builds a torch for this node's GPUs."""
        gpus = self.architectures(vendor)
        flavor = "rocm7.2" if vendor == "AMD" and not gpus else hardware.fitting_flavor(gpus, self.driver_cuda)
        if flavor:
            return self.rebuild(flavor)
        if hardware.fitting_flavor(gpus, None):
            return "no flavor runs under this driver; ask the administrators to upgrade it"
        return "no flavor has code for this GPU; ask for another model, as in --gres=gpu:TYPE:1"

    def rebuild(self, flavor: str) -> str:
        pip = f"python -m pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{flavor}"
        return f"torchkiln build --flavor {flavor}" + ("" if self["locked"] else f" (or, in place: {pip})")
