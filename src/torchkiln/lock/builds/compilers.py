"""Choosing the conda-forge compilers for a source package."""

from torchkiln.catalog.flavors import USUAL_GCC
from torchkiln.conda.channels import Channels, is_for_cuda, virtual_packages
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.builds.survey import Survey
from torchkiln.lock.model import NVCC, Lock, LockedFile
from torchkiln.spec.rules import CUDA_HEADERS, matches
from torchkiln.system.errors import Unsatisfiable


def solve_compilers(channels: Channels, lock: Lock, found: Survey, name: str) -> tuple[LockedFile, ...]:
    if not found.compiles:
        return ()
    variant, glibc = lock.variant, lock.record.glibc
    # What it compiles must load with the environment's own libstdc++.
    runtime = [_major(package) for package in lock.conda if package.name in ("libstdcxx", "libstdcxx-ng")]
    gcc = max(8, min([USUAL_GCC if found.cuda == "no" else variant.usual_gcc, *runtime]))
    specs = [f"gxx <{gcc + 1}", f"sysroot_{lock.platform.conda_subdir} <={glibc}", "binutils", "make", "ninja"]
    specs += [*found.programs, *["gfortran"] * found.fortran]
    if found.cuda != "no" and variant.cuda:
        specs += _cuda_specs(channels, variant.cuda)
    solution = channels.solve(specs, virtual_packages(lock.platform, glibc, None))
    if not solution:
        message = f"conda-forge has no set of compilers for {name}: {', '.join(specs)}"
        raise Unsatisfiable(message, "take a version of it that has a wheel, or another flavor")
    return tuple(
        LockedFile(
            name=record.name.normalized,
            version=str(record.version),
            file=channels.stored_address(record.url),
            sha256=(record.sha256 or b"").hex(),
        )
        for record in sorted(solution, key=lambda record: record.name.normalized)
        # A build links to the copies of these that torch brings, which spares a gigabyte.
        if not matches("conda.cuda_libraries", record.name.normalized)
    )


def _cuda_specs(channels: Channels, cuda: str) -> list[str]:
    """Return none for a CUDA before 12, whose nvcc conda-forge does not have."""
    listed = channels.records([NVCC, *CUDA_HEADERS])
    usable = [name for name, records in listed.items() if any(is_for_cuda(record, cuda) for record in records)]
    return [f"cuda-version {cuda}.*", *usable] if NVCC in usable else []


def _major(package: CondaPackage) -> int:
    return int(package.version.partition(".")[0])
