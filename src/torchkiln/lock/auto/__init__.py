"""What `--flavor auto` decides: the flavor, and the cutoff date for the releases that old code gets."""
