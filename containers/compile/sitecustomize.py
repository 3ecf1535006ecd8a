"""Python loads this in every process of a source build."""

import errno
import os
import socket

_connect = socket.socket.connect


def _connect_locally(self, address):
    if self.family in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.ENETUNREACH, "a source build may not use the network")
    return _connect(self, address)


socket.socket.connect = _connect_locally

# Some packages compile their kernels only if they see a GPU.
if os.environ.get("TORCHKILN_PRETEND_GPU"):
    import torch

    _capability = divmod(int(os.environ["TORCHKILN_PRETEND_GPU"]), 10)
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: _capability
