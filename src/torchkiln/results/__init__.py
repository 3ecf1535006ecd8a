"""Checking and timing an image, and keeping and comparing the results."""
