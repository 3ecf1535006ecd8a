"""The operations that are timed, each with a reference for its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

# A whole float64 product would take minutes on the host; this many rows or columns take a second.
_CHECKED = 64
# As in mixed-precision training: without it, the gradients would be too small for fp16.
_LOSS_SCALE = 2.0**14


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
    """How many n x n matrix products one step does; 0 for one that moves n bytes."""
    prepare: Callable[[Any, int, str, Any], Prepared]
    """Takes torch, n, the device and the dtype."""


def _matrices(torch: Any, size: int, device: str, dtype: Any) -> tuple[Any, Any]:
    """Scaled so that their product's entries are near 1, which every precision can hold."""
    torch.manual_seed(0)
    first, second = (torch.randn(size, size, device=device) for _ in range(2))
    return first.to(dtype), second.mul_(size**-0.5).to(dtype)


def _matmul(torch: Any, size: int, device: str, dtype: Any) -> Prepared:
    a, b = _matrices(torch, size, device, dtype)
    product = torch.empty_like(a)

    def step() -> Any:
        return torch.matmul(a, b, out=product)

    def error() -> float:
        rows = _spread(size)
        return _relative_error(step()[rows], _exact(a[rows]) @ _exact(b))

    return Prepared(step, error)


def _backward(torch: Any, size: int, device: str, dtype: Any) -> Prepared:
    x, w = _matrices(torch, size, device, dtype)
    w.requires_grad_()
    scale = torch.tensor(_LOSS_SCALE, device=device, dtype=dtype)

    def step() -> Any:
        w.grad = None
        loss = (x @ w).pow(2).mean()
        loss.backward(scale)
        return w.grad

    def error() -> float:
        columns, exact = _spread(size), _exact(x)
        gradient = exact.t() @ (exact @ _exact(w[:, columns])) * (2 * _LOSS_SCALE / x.numel())
        return _relative_error(step()[:, columns], gradient)

    return Prepared(step, error)


def _train(torch: Any, size: int, device: str, dtype: Any) -> Prepared:
    def error() -> float:
        """Return the error of a small copy of the model, since every weight depends on the whole batch."""
        x, w = _matrices(torch, 2 * _CHECKED, device, torch.float32)
        found = _trainer(torch, x.to(dtype), w)()
        reference = _trainer(torch, _exact(x), _exact(w))()
        return _relative_error(_exact(found) - _exact(w), _exact(reference) - _exact(w))

    x, w = _matrices(torch, size, device, torch.float32)
    return Prepared(_trainer(torch, x.to(dtype), w), error)


def _trainer(torch: Any, x: Any, start: Any) -> Callable[[], Any]:
    """Return one SGD step of a two-layer network, with the weights cast to the batch's type as autocast would."""
    weights = [start.clone().requires_grad_() for _ in range(2)]
    target = x.flip(0).to(start.dtype)

    def step() -> Any:
        output = torch.tanh(x @ weights[0].to(x.dtype)) @ weights[1].to(x.dtype)
        loss = (output.to(start.dtype) - target).pow(2).mean()
        (loss * _LOSS_SCALE).backward()
        with torch.no_grad():  # torch.optim would spend seconds on importing the compiler
            for each in weights:
                each.sub_(each.grad, alpha=1 / _LOSS_SCALE)
                each.grad = None
        return weights[0]

    return step


def _host_to_device(torch: Any, size: int, device: str, dtype: Any) -> Prepared:
    source = torch.empty(size // 4, dtype=dtype, pin_memory=device.startswith("cuda")).uniform_()
    copy = torch.empty_like(source, device=device)

    def step() -> Any:
        return copy.copy_(source, non_blocking=True)

    return Prepared(step, lambda: float(not torch.equal(step().cpu(), source)))


def _spread(size: int) -> slice:
    return slice(None, None, max(1, size // _CHECKED))


def _exact(tensor: Any) -> Any:
    return tensor.detach().cpu().double()


def _relative_error(found: Any, reference: Any) -> float:
    return float((_exact(found) - reference).norm() / reference.norm())


MATMUL = Workload("matmul", gpu_size=8000, cpu_size=1024, products=1, prepare=_matmul)
BACKWARD = Workload("backward", gpu_size=4096, cpu_size=768, products=2, prepare=_backward)
TRAIN = Workload("train", gpu_size=4096, cpu_size=512, products=5, prepare=_train)
HOST_TO_DEVICE = Workload("host_to_device", gpu_size=256 << 20, cpu_size=0, products=0, prepare=_host_to_device)
COMPUTING = (MATMUL, BACKWARD, TRAIN)
