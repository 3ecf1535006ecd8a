"""Conda packages: their lock format, installing them, and the pinned toolchain made of them."""
