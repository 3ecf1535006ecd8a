"""The activation script that sets a spec's variables, however the environment is started."""

import re
import shlex
from collections.abc import Mapping

_SCRIPT = "etc/conda/activate.d/zz-torchkiln-variables.sh"
_REFERENCE = re.compile(r"\$(\$)|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}|([^$]+|\$)", re.ASCII)


def activation_files(variables: Mapping[str, str], environment: str) -> dict[str, bytes]:
    """Return the script by its path below `environment`, or nothing if there are no variables."""
    lines = [f"export {name}={_as_shell_word(value)}\n" for name, value in variables.items()]
    return {f"{environment}/{_SCRIPT}": "".join(lines).encode()} if lines else {}


def _as_shell_word(value: str) -> str:
    return "".join(
        f'"${{{name or braced}:-}}"' if name or braced else shlex.quote(dollar or text)
        for dollar, name, braced, text in _REFERENCE.findall(value)
    )
