"""The facts about flavors, GPUs and platforms, which are kept as data."""
