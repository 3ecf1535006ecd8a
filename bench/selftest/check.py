"""What a check of the self-test is, and how its answer is compared with the CPU's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

from .. import facts

OTHER_NODE = "try another node; if it fails there too, report it with `torchkiln doctor --report report.json`"


@dataclass(frozen=True)
class Check:
    id: str
    title: str
    function: Callable[[Any, str], None]
    """It takes torch and a device, and raises an error if the answer is wrong."""
    remedy: str = OTHER_NODE
    """This is the remedy for a failure that has no known cause."""
    package: str = ""
    """The check applies only where this distribution is installed."""
    needs_gpu: bool = False


class Skipped(Exception):
    """The check cannot run here, for a reason that is no fault. The arguments are the reason and a remedy."""


def require_torch(torch: Any, *release: int) -> None:
    if facts.numbers(torch.__version__) < release:
        raise Skipped(f"it came with torch {'.'.join(map(str, release))}", "lock a newer torch to use it")


def require_capability(torch: Any, device: str, major: int, minor: int = 0) -> None:
    """Skip the check on an NVIDIA GPU that is older than this."""
    if device.startswith("cuda") and torch.version.cuda and torch.cuda.get_device_capability(device) < (major, minor):
        raise Skipped(f"it needs a GPU of sm_{major}{minor} or later", "ask for a newer type of GPU to use it")


def require_close(found: Any, expected: Any, tolerance: float = 1e-2) -> None:
    """Raise an error unless two tensors agree. The default tolerance allows for tf32 and half precision."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    if found.shape != expected.shape:
        raise ArithmeticError(f"the result is wrong: its shape is {tuple(found.shape)}, not {tuple(expected.shape)}")
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-12))
    if not error < tolerance:
        raise ArithmeticError(f"the result is wrong: it differs from the CPU's by {error:.1e}")


def compare_with_cpu(
    torch: Any, device: str, function: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Any]
) -> None:
    """Compare a function's result and its gradients with those of the reference on the CPU, in double precision."""
    ours = [each.detach().to(device).requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = function(*ours), reference(*exact)
    require_close(found, expected)
    weights = torch.randn(expected.shape)
    found.backward(weights.to(found))
    expected.backward(weights.to(expected))
    for mine, theirs in zip(ours, exact):
        require_close(mine.grad, theirs.grad)


def plain_attention(query: Any, key: Any, value: Any) -> Any:
    """Return attention by its definition, for tensors whose axes are batch, head, position and feature."""
    return (query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5).softmax(-1) @ value
