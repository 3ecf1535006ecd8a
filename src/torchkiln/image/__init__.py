"""From a lock to an image, and running commands in one."""
