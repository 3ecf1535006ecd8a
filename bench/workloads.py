"""The operations that are timed, each with a float64 reference for its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

# A whole float64 product would take minutes on the host; this many rows or columns take a second.
_CHECKED = 64


@dataclass(frozen=True)
class Prepared:
    step: Callable[[], Any]
    error: Callable[[], float]
    """The relative error of the step's result."""


@dataclass(frozen=True)
class Workload:
    name: str
    gpu_size: int
    cpu_size: int
    products: int
    """How many n x n matrix products one step does."""
    prepare: Callable[[Any, Any, Any], Prepared]

    def flop(self, size: int) -> int:
        return self.products * 2 * size**3


def operands(torch: Any, size: int, device: str) -> list[Any]:
    """Two matrices, the same on every device."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, size, generator=generator).to(device) for _ in range(2)]


def _matmul(torch: Any, a: Any, b: Any) -> Prepared:
    product = torch.empty_like(a)

    def step() -> Any:
        return torch.matmul(a, b, out=product)

    def error() -> float:
        rows = _spread(a)
        return _relative_error(step()[rows], _exact(a[rows]) @ _exact(b))

    return Prepared(step, error)


def _backward(torch: Any, x: Any, w: Any) -> Prepared:
    w.requires_grad_()

    def step() -> Any:
        w.grad = None
        loss = (x @ w).pow(2).mean()
        loss.backward()
        return w.grad

    def error() -> float:
        columns, exact = _spread(w), _exact(x)
        gradient = exact.t() @ (exact @ _exact(w[:, columns])) * (2 / x.numel())
        return _relative_error(step()[:, columns], gradient)

    return Prepared(step, error)


def _spread(matrix: Any) -> slice:
    return slice(None, None, max(1, len(matrix) // _CHECKED))


def _exact(tensor: Any) -> Any:
    return tensor.detach().cpu().double()


def _relative_error(found: Any, reference: Any) -> float:
    return float((_exact(found) - reference).norm() / reference.norm())


WORKLOADS = (
    Workload("matmul", gpu_size=8000, cpu_size=2048, products=1, prepare=_matmul),
    Workload("backward", gpu_size=4096, cpu_size=1024, products=2, prepare=_backward),
)
