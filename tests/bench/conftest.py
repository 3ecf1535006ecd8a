"""bench/ is loaded under the name that it gives itself."""

import importlib.util
import sys

from torchkiln.system.assets import BENCH

_spec = importlib.util.spec_from_file_location("torchkiln_bench", BENCH / "__init__.py")
sys.modules["torchkiln_bench"] = importlib.util.module_from_spec(_spec)
