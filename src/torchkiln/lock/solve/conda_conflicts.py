"""Finding what conda's answer has that the pip side cannot live with."""

from collections.abc import Mapping, Sequence

from torchkiln.conda.lockfile import CondaPackage, dependency_closure
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.solve.partition import OURS, Partition
from torchkiln.lock.solve.provided import Provided
from torchkiln.spec.conda_syntax import conda_range, is_within
from torchkiln.system.errors import Unsatisfiable


def second_torch_in(partition: Partition, locked: Sequence[CondaPackage]) -> Conflict | None:
    """Return a conflict if conda has brought in a torch of its own beside the wheel."""

    def brings_torch(name: str) -> bool:
        return any(package.name in ("pytorch", "libtorch") for package in dependency_closure([name], locked))

    culprits = [item for item in partition.conda if not partition.conda_owns_torch and brings_torch(item.name)]
    if not culprits:
        return None
    first = min(culprits, key=partition.is_python)
    message = f"{first.name} needs conda's own torch, which would be a second one ({first.origin})"
    error = Unsatisfiable(message, "remove it, or let conda supply torch: --source conda-forge")
    can_move = partition.is_python(first)
    return (
        Conflict(Kind.SECOND_TORCH, error, frozenset(i.name for i in culprits))
        if can_move
        else Conflict(Kind.CONDA, error)
    )


def broken_limits_in(
    partition: Partition, locked: Sequence[CondaPackage], provided: Mapping[str, Provided]
) -> Conflict | None:
    """Return a conflict if what conda has brought in goes against the pip side's pins or the limits."""
    spec = partition.spec
    tied_to_pip = {*spec.no_binary, *(name for address in spec.addresses for name in address.only)}
    versions, caps = {package.name: package.version for package in locked}, []
    for item in (*partition.pip, *partition.constraints):
        found = provided.get(item.name)
        if found and (item.url or item.hashes or item.name in tied_to_pip):
            message = f"{item.name} is to be one of pip's files, but a conda package needs it too ({item.origin})"
            return Conflict(Kind.BOTH_SIDES, Unsatisfiable(message, "move the packages that need it under `pip:`"))
        name, version = (found.by.name, found.stub.version) if found else (item.name, versions.get(item.name))
        if version and (found or item.origin == OURS) and not is_within(version, conda_range(item.specifier)):
            caps.append((name, conda_range(item.specifier)))
    if (cuda := partition.choice.torch.variant.cuda) and "cuda-version" in versions:
        major = f"{cuda.partition('.')[0]}.*"
        caps += [] if is_within(versions["cuda-version"], major) else [("cuda-version", major)]
    new = tuple(cap for cap in caps if cap not in partition.caps)
    return Conflict(Kind.BEYOND_LIMITS, Unsatisfiable("conda breaks the pip side's pins"), ranges=new) if new else None
