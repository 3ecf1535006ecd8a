"""The user's project: its folder, its settings, its site and what a command asks of it."""
