"""Starting a command in an image. Python describes the run as a RunSpec, and the bash library start.sh starts it."""
