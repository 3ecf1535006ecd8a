"""`python bench` times torch, and `python bench doctor` checks it."""

import importlib
import importlib.util
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGE = "torchkiln_bench"

# Loaded under a name of its own and off sys.path, so that it neither hides a user's module nor is hidden by one.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
spec = importlib.util.spec_from_file_location(PACKAGE, HERE / "__init__.py")
assert spec
sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
sys.exit(importlib.import_module(f"{PACKAGE}.cli").main(sys.argv[1:]))
