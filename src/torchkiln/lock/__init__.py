"""From a spec to a lock: choosing torch, then solving the conda side and the pip side."""
