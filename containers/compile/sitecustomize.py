"""Python loads this in every process of a source build."""

import errno
import os
import socket
import urllib.error
import urllib.request

_REASON = "a source build may not use the network"
_connect = socket.socket.connect


def _connect_locally(self, address):
    if self.family in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.ENETUNREACH, _REASON)
    return _connect(self, address)


def _find_nothing(self, connection, request, **options):
    """Answer a download with 404, after which a package that looks for its prebuilt wheel compiles instead."""
    raise urllib.error.HTTPError(request.full_url, 404, _REASON, {}, None)


socket.socket.connect = _connect_locally
urllib.request.AbstractHTTPHandler.do_open = _find_nothing

# Some packages compile their kernels only if they see a GPU.
if os.environ.get("TORCHKILN_PRETEND_GPU"):
    import torch

    _capability = divmod(int(os.environ["TORCHKILN_PRETEND_GPU"]), 10)
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: _capability
