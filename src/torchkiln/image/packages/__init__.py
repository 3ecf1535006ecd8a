"""Turning each package into a layer."""
