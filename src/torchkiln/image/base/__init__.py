"""The system under the environment: the built-in one, or the user's own."""
