"""Watching a job, and judging what was seen.

A copy of this package travels with each job and runs under the image's Python. So it needs only the standard library
of Python 3.7, and its imports are relative.
"""
