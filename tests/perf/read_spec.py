"""Times reading a spec of 2,000 lines in each format, beside only parsing its requirements with `packaging`."""

import json
import tempfile
import timeit
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement

from torchkiln.spec.loader import load_spec

LINES = [f"package-{number}=={number}.0" for number in range(2000)]
FORMATS = {
    "requirements.txt": "\n".join(LINES),
    "environment.yml": "dependencies:\n" + "".join(f"  - {line}=py311_0\n".replace("==", "=") for line in LINES),
    "pyproject.toml": f"[project]\ndependencies = {json.dumps(LINES, indent=2)}\n",
}


def best(action):
    return min(timeit.repeat(action, number=1, repeat=5))


if __name__ == "__main__":
    baseline = best(lambda: list(map(Requirement, LINES)))
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FORMATS.items():
            Path(folder, name).write_text(text)
            seconds = best(partial(load_spec, Path(folder), Path(folder, name)))
            print(f"{name}: {seconds:.3f} s, {seconds / baseline:.1f} times the baseline")
