"""The checks of torch's own layers, of mixed precision, and of getting data in and checkpoints out."""

from __future__ import annotations

import copy
import tempfile
from functools import partial
from typing import Any

from .. import facts
from .check import Check, Skipped, compare_with_cpu, plain_attention, require_close, require_torch

# Each back end's name in torch.nn.attention, and its switch in older releases.
_ATTENTION = {
    "math": ("MATH", "enable_math"),
    "flash": ("FLASH_ATTENTION", "enable_flash"),
    "efficient": ("EFFICIENT_ATTENTION", "enable_mem_efficient"),
    "cudnn": ("CUDNN_ATTENTION", ""),
}


def convolution(torch: Any, device: str) -> None:
    convolve = partial(torch.nn.functional.conv2d, padding=1)
    compare_with_cpu(torch, device, convolve, convolve, [torch.randn(4, 16, 32, 32), torch.randn(32, 16, 3, 3)])


def batch_norm(torch: Any, device: str) -> None:
    def normalize(images: Any, weight: Any, bias: Any) -> Any:
        # With running statistics, the work goes to cuDNN or MIOpen as it does in a model.
        mean, variance = torch.zeros_like(bias), torch.ones_like(bias)
        return torch.nn.functional.batch_norm(images, mean, variance, weight, bias, training=True)

    inputs = [torch.randn(8, 16, 16, 16), torch.randn(16), torch.randn(16)]
    compare_with_cpu(torch, device, normalize, normalize, inputs)


def _attention(backend: str, torch: Any, device: str) -> None:
    name, switch = _ATTENTION[backend]
    on_gpu = device.startswith("cuda")
    require_torch(torch, *((2, 3) if not switch else (2, 0) if on_gpu or backend == "math" else (2, 1)))
    if facts.numbers(torch.__version__) >= (2, 3):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        only_this = sdpa_kernel(getattr(SDPBackend, name))
    else:
        only_this = torch.backends.cuda.sdp_kernel(**{each: each == switch for _, each in _ATTENTION.values() if each})
    inputs = [torch.randn(2, 4, 128, 64).to(torch.float16 if on_gpu else torch.float32) for _ in range(3)]
    try:
        with only_this:
            compare_with_cpu(torch, device, torch.nn.functional.scaled_dot_product_attention, plain_attention, inputs)
    except RuntimeError as error:
        if backend == "math" or not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            raise
        raise Skipped(
            "this torch has no such kernel for this device", "torch uses another back end by itself"
        ) from None


def _model(torch: Any) -> Any:
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))


def _weights(torch: Any, model: Any) -> Any:
    return torch.cat([each.detach().cpu().flatten() for each in model.parameters()])


def mixed_precision(torch: Any, device: str) -> None:
    """Take one scaled step in half precision, and then one that overflows and must leave the weights alone."""
    kind = device.partition(":")[0]
    require_torch(torch, *{"cuda": (1, 6), "cpu": (1, 10)}.get(kind, (2, 8)))
    is_new = facts.numbers(torch.__version__) >= (2, 3)
    scaler = torch.amp.GradScaler(kind, 1024.0) if is_new else torch.cuda.amp.GradScaler(1024.0, enabled=kind == "cuda")
    exact, inputs = _model(torch), torch.randn(32, 64)
    model, before = copy.deepcopy(exact).to(device), _weights(torch, exact)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(factor: float) -> Any:
        optimizer.zero_grad()
        with torch.autocast(kind) if hasattr(torch, "autocast") else torch.cuda.amp.autocast():
            loss = model(inputs.to(device)).float().pow(2).mean() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return _weights(torch, model)

    exact(inputs).pow(2).mean().backward()
    after = step(1.0)
    require_close(before - after, torch.cat([each.grad.flatten() for each in exact.parameters()]), 5e-2)
    if scaler.is_enabled():
        require_close(step(float("inf")), after, 1e-9)


def data_loader(torch: Any, device: str) -> None:
    images, on_gpu = torch.randn(64, 3, 64, 64), device.startswith("cuda")
    # A fork needs no importable main module, which this program does not have.
    loader = torch.utils.data.DataLoader(images, 8, num_workers=2, pin_memory=on_gpu, multiprocessing_context="fork")
    batches = list(loader)
    if on_gpu and not all(batch.is_pinned() for batch in batches):
        raise RuntimeError("the batches are not in pinned memory")
    require_close(torch.cat([batch.to(device, non_blocking=True) for batch in batches]), images, 1e-9)


def checkpoint(torch: Any, device: str) -> None:
    """Save a model and its optimizer after one step, and compare the next step with that of a copy on the CPU."""
    inputs, models = torch.randn(32, 64), [_model(torch).to(device), _model(torch)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]

    def step(number: int, place: str) -> Any:
        before = _weights(torch, models[number])
        optimizers[number].zero_grad()
        models[number](inputs.to(place)).pow(2).mean().backward()
        optimizers[number].step()
        return _weights(torch, models[number]) - before

    step(0, device)
    with tempfile.TemporaryDirectory() as folder:
        torch.save([models[0].state_dict(), optimizers[0].state_dict()], f"{folder}/checkpoint.pt")
        for target, state in zip((models[1], optimizers[1]), torch.load(f"{folder}/checkpoint.pt", map_location="cpu")):
            target.load_state_dict(state)
    require_close(step(0, device), step(1, "cpu"))


CHECKS = [
    Check("convolution", "a convolution, forward and backward", convolution),
    Check("batch-norm", "batch norm, forward and backward", batch_norm),
    *(
        Check(f"attention-{name}", f"attention in the {name} back end", partial(_attention, name), needs_gpu=on_gpu)
        for name, on_gpu in zip(_ATTENTION, (False, False, True, True))
    ),
    Check("mixed-precision", "a step under autocast, with gradient scaling where torch has it", mixed_precision),
    Check("data-loader", "a DataLoader with two workers, and pinned memory on a GPU", data_loader),
    Check("checkpoint", "saving and loading a model with its optimizer", checkpoint),
]
