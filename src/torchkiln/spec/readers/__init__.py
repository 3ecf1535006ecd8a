"""One module for each format of spec file."""
