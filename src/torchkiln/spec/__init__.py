"""From a user's file to a spec in which the flavor owns torch."""
