"""One real call into each compiled package that we know. A package can import and yet have no kernel that runs."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable

from .check import Check, plain_attention, require_capability, require_close


def _numpy(torch: Any, device: str) -> None:
    x = torch.rand(64, 64)
    array = x.to(device).cpu().numpy()
    require_close(torch.from_numpy(array @ array), x @ x)


def _torchvision(torch: Any, device: str) -> None:
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], device=device)
    kept = import_module("torchvision.ops").nms(boxes, torch.tensor([0.8, 0.9, 0.7], device=device), 0.5)
    require_close(kept, torch.tensor([1, 2]))


def _torchaudio(torch: Any, device: str) -> None:
    """Filter an impulse with one pole, which gives powers of a half."""
    signal, feedback, forward = (torch.tensor(each, device=device) for each in ([1.0, 0, 0, 0], [1, -0.5], [1.0, 0]))
    found = import_module("torchaudio.functional").lfilter(signal, feedback, forward)
    require_close(found, torch.tensor([1, 0.5, 0.25, 0.125]))


def _attention(torch: Any, device: str, function: Callable[..., Any]) -> None:
    """Check an attention whose axes are batch, position, head and feature."""
    inputs = [torch.randn(2, 128, 4, 64).half() for _ in range(3)]
    expected = plain_attention(*(each.double().transpose(1, 2) for each in inputs)).transpose(1, 2)
    require_close(function(*(each.to(device) for each in inputs)), expected)


def _flash_attn(torch: Any, device: str) -> None:
    require_capability(torch, device, 8)
    module = import_module("flash_attn.flash_attn_interface")

    def first_version(*inputs: Any) -> Any:
        starts = torch.tensor([0, 128, 256], dtype=torch.int32, device=device)
        flat = module.flash_attn_unpadded_func(*(each.flatten(0, 1) for each in inputs), starts, starts, 128, 128, 0.0)
        return flat.view_as(inputs[0])

    _attention(torch, device, first_version if hasattr(module, "flash_attn_unpadded_func") else module.flash_attn_func)


def _xformers(torch: Any, device: str) -> None:
    _attention(torch, device, import_module("xformers.ops").memory_efficient_attention)


def _bitsandbytes(torch: Any, device: str) -> None:
    functional, x = import_module("bitsandbytes.functional"), torch.randn(4096)
    require_close(functional.dequantize_blockwise(*functional.quantize_blockwise(x.to(device))), x, 5e-2)


def _torch_scatter(torch: Any, device: str) -> None:
    values, groups = torch.tensor([1.0, 5, 3, 2], device=device), torch.tensor([0, 0, 1, 1], device=device)
    require_close(import_module("torch_scatter").scatter_max(values, groups)[0], torch.tensor([5, 3]))


def _torch_cluster(torch: Any, device: str) -> None:
    points, query = torch.tensor([[0.0, 0], [5, 5], [9, 9]], device=device), torch.tensor([[4.0, 4]], device=device)
    require_close(import_module("torch_cluster").knn(points, query, 1)[1], torch.tensor([1]))


def _causal_conv1d(torch: Any, device: str) -> None:
    x, weight = torch.randn(2, 16, 64), torch.randn(16, 4)
    expected = torch.nn.functional.conv1d(x, weight.unsqueeze(1), padding=3, groups=16)[..., :64]
    require_close(import_module("causal_conv1d").causal_conv1d_fn(x.to(device), weight.to(device)), expected)


def _mamba_ssm(torch: Any, device: str) -> None:
    scan = import_module("mamba_ssm.ops.selective_scan_interface")
    inputs = [
        torch.randn(2, 4, 32),
        torch.rand(2, 4, 32),
        -torch.rand(4, 8),
        torch.randn(2, 8, 32),
        torch.randn(2, 8, 32),
    ]
    require_close(scan.selective_scan_fn(*(each.to(device) for each in inputs)), scan.selective_scan_ref(*inputs))


def _check(package: str, title: str, function: Callable[[Any, str], None], needs_gpu: bool = False) -> Check:
    remedy = (
        f"{package} does not fit this torch or this GPU; take another build: torchkiln lock --upgrade-package {package}"
    )
    return Check(package, title, function, remedy, package, needs_gpu)


CHECKS = [
    _check("numpy", "passing a tensor to NumPy and back", _numpy),
    _check("torchvision", "torchvision's non-maximum suppression", _torchvision),
    _check("torchaudio", "torchaudio's recursive filter", _torchaudio),
    _check("bitsandbytes", "bitsandbytes' 8-bit quantization", _bitsandbytes),
    _check("torch-scatter", "torch-scatter's scatter_max", _torch_scatter),
    _check("torch-cluster", "torch-cluster's nearest neighbours", _torch_cluster),
    _check("flash-attn", "flash-attn's attention", _flash_attn, needs_gpu=True),
    _check("xformers", "xformers' memory-efficient attention", _xformers, needs_gpu=True),
    _check("causal-conv1d", "causal-conv1d's convolution", _causal_conv1d, needs_gpu=True),
    _check("mamba-ssm", "mamba-ssm's selective scan", _mamba_ssm, needs_gpu=True),
]
