"""What `--flavor auto` decides: the flavor, and the day whose releases old code gets."""
