"""The conda packages that let an image compile CUDA code while it runs."""

from torchkiln.conda.channels import Channels, is_for_cuda
from torchkiln.lock.torch.candidates import Candidate
from torchkiln.spec.model import Note, Spec
from torchkiln.spec.rules import CUDA_HEADERS, matches
from torchkiln.system.errors import Unsatisfiable
from torchkiln.system.text import Origin

SETTING = Origin("the setting nvcc")
_NVCC = "cuda-nvcc"
# torch's wheels bring the other libraries' headers, but no name that -lcurand could find.
_BESIDE_WHEELS = ("cuda-cccl", "cuda-cudart-dev", "libcurand-dev")


def cuda_tools_for(spec: Spec, torch: Candidate, channels: Channels) -> tuple[list[str], list[Note]]:
    """Return the requirements that the spec's CUDA tools come to for this torch, and what to say of them."""
    variant, requirements, notes = torch.variant, [], []

    def available(*names: str) -> list[str]:
        listed = channels.records(names).items() if variant.cuda else ()
        return [name for name, records in listed if any(is_for_cuda(each, variant.cuda or "") for each in records)]

    for item in spec.cuda_tools:
        name = _NVCC if matches("conda.cuda_compiler", item.name) else item.name
        if available(name):
            requirements.append(name)
            notes.append(Note("chose", f"{name} for CUDA {variant.cuda}", "no wheel of torch brings it", item.origin))
        elif item.origin == SETTING and variant.cuda:
            message = f"nvcc = true cannot be met: conda-forge has no nvcc for CUDA {variant.cuda}"
            raise Unsatisfiable(message, "take a flavor of CUDA 12 or later, or build on a --base that has nvcc")
        else:
            notes.append(Note("dropped", item.name, "the channels do not have it for this flavor", item.origin))
    if _NVCC in requirements:
        headers = available(*(CUDA_HEADERS if torch.build else _BESIDE_WHEELS))
        requirements += [*headers, f"gxx<{variant.usual_gcc + 1}", "ninja"]
    return requirements, notes
