"""Files, processes, errors and the cache: the parts that know nothing about PyTorch."""
