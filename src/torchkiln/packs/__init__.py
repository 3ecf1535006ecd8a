"""Packing a data set into one squashfs file, which a run mounts as a folder."""
