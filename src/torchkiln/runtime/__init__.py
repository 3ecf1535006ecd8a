"""Starting a command in an image: one description, and the runtimes that render it."""
