"""Each command turns its flags into a request, and the result into text."""
