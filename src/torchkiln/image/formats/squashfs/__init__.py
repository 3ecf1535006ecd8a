"""Writing a squashfs from parts that were compressed earlier, which mksquashfs cannot do.

A layer is a folder's compressed data with an index. An image is its layers' data, end to end, and new tables.
"""
