"""Records of runs: making them, finding them, replaying them and archiving them."""
