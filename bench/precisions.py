"""Number formats, and which of them a device has in hardware."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import facts
from .devices import Device


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: str
    tolerance: float
    """The relative error that counts as wrong."""

    def switch_on(self, torch: Any) -> str | None:
        """Allow tf32 or forbid it, and say how."""
        if facts.numbers(torch.__version__) < (1, 7):
            return None
        tf32 = self.name == "tf32"
        # torch raises an error once its old and its new switch have both been used.
        new = facts.numbers(torch.__version__) >= (2, 9)
        name, value = ("fp32_precision", "tf32" if tf32 else "ieee") if new else ("allow_tf32", tf32)
        setattr(torch.backends.cuda.matmul, name, value)
        return f"{name}={value}"


# fp32 errs by about 1e-6 at these sizes, and tf32 in its place by 3e-4 or more.
FP32 = Precision("fp32", "float32", 1e-4)
TF32 = Precision("tf32", "float32", 1e-2)
FP16 = Precision("fp16", "float16", 1e-2)
BF16 = Precision("bf16", "bfloat16", 5e-2)


def available(torch: Any, device: Device) -> list[Precision]:
    """Return the precisions that the hardware has. torch's is_bf16_supported would count emulation."""
    release, gpu = facts.numbers(torch.__version__), device.architecture or ""
    if gpu.startswith("sm_"):
        level = int(gpu[3:])
        has = {TF32: level >= 80, FP16: level >= 70 or level == 60, BF16: level >= 80}
    elif gpu:
        recent = gpu.startswith(("gfx94", "gfx95"))
        bf16 = recent or gpu.startswith(("gfx908", "gfx90a", "gfx11", "gfx12"))
        has = {TF32: recent and release >= (2, 7), FP16: True, BF16: bf16}
    elif device.type == "mps":
        has = {FP16: True}
    else:
        flags = facts.read(Path("/proc/cpuinfo")).split()
        has = {BF16: "avx512_bf16" in flags and release >= (1, 13) and torch.backends.mkldnn.is_available()}
    return [FP32, *(precision for precision, found in has.items() if found)]
