"""Choosing the build of torch, which happens before anything is solved."""
