"""Locked, checked and timed PyTorch images. The only public API is `torchkiln.cli.collection`."""

__version__ = "0.4.1"
