"""Checking an image against the locks inside it."""
