"""Adding packages to a spec and removing them, with its comments and its layout left as they are."""
