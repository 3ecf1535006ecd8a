"""Package sources: where they are, what they list, and fetching from them."""
