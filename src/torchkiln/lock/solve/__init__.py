"""Solving the conda side and the pip side around one build of torch."""
