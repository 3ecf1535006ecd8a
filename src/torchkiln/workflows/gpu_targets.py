"""Which GPUs the packages that come as source are compiled for."""

import os

from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.gpu_architectures import PTX, can_compile, default_targets, in_order, parse_targets, runs_on
from torchkiln.cluster.compatibility import Placement
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError

AUTO = "auto"
"""As the value of --gpu-arch, this forgets an earlier choice."""


def asked_targets(text: str, variant: Variant, where: str = "--gpu-arch") -> tuple[str, ...]:
    """Return the targets that the user wrote, and refuse those that the flavor cannot compile for."""
    targets = () if text.strip().lower() == AUTO else parse_targets(text, where)
    if wrong := [target for target in targets if not can_compile(variant, target)]:
        if variant.cuda:
            hint = f"its nvcc compiles for {', '.join(f'sm_{number}' for number in variant.nvcc_targets)}"
        else:
            hint = "it takes AMD's names, such as gfx90a" if variant.rocm else "it uses no GPU"
        message = f"{variant.name} cannot compile for {', '.join(wrong)} ({where})"
        raise InputError(message, f"{hint}; `torchkiln flavors` lists each flavor's GPUs")
    return targets


def choose_targets(project: Project, lock: Lock, given: str, place: Placement) -> tuple[str, ...]:
    """Return the first that there is: the flag's, torch's variable's, the lock's, the site's or the usual ones."""
    variant = lock.variant
    variable = "TORCH_CUDA_ARCH_LIST" if variant.cuda else "PYTORCH_ROCM_ARCH"
    offers = {
        "as --gpu-arch says": asked_targets(given, variant),
        f"as {variable} says": () if given else asked_targets(os.environ.get(variable, ""), variant, variable),
        f"as --gpu-arch last said; --gpu-arch {AUTO} forgets that": () if given else lock.record.gpu_arch,
        f"the GPUs of {place.site.title}; --gpu-arch chooses others": _site_targets(lock, place),
        "which serve most GPUs in use; fewer in --gpu-arch compile sooner": default_targets(
            variant, lock.torch_release
        ),
    }
    reason, targets = next(offer for offer in offers.items() if offer[1])
    project.reporter.note(f"GPU code is compiled for {', '.join(targets)}, {reason}")
    return targets


def _site_targets(lock: Lock, place: Placement) -> tuple[str, ...]:
    """Return the targets for a site's GPUs. A job may go to any partition, so all count unless a type is named."""
    places = [place, *(Placement(place.site, name) for name in place.site.partitions if not place.gpu_type)]
    torchs = lock.variant.architectures(lock.torch_release)
    gpus = (gpu for each in places for gpu in each.gpus.values() if can_compile(lock.variant, gpu))
    targets = in_order(gpu for gpu in gpus if not torchs or runs_on(torchs, gpu))
    return (*targets[:-1], targets[-1] + PTX) if targets and lock.variant.cuda else targets
