"""The patterns that both Python and the bash library apply. They are written in bash, since a node has no torchkiln."""

import re

from torchkiln.system.assets import START_LIBRARY, START_PARTS

_TEXT = "\n".join(path.read_text(encoding="utf-8") for path in (START_LIBRARY, *START_PARTS))
PATTERNS: dict[str, str] = dict(re.findall(r"(?m)^kiln_(\w+)='(.*)'$", _TEXT))
