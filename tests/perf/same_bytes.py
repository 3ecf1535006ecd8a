"""Whether many builds of the cpu starter give one SIF: python -m tests.perf.same_bytes [COUNT]

The cores, the hash seed and the state of the cache vary from build to build.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.user import User
from torchkiln.system.files import sha256_file

with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
    user = User(Path(folder, "project"), TORCHKILN_CACHE=Path(folder, "cache"))
    for number in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        jobs, dropped = random.choice([1, 2, 3, 8]), (1, 0.5, 1, 0.1)[number % 4]
        for layer in Path(folder).glob("cache/layers/*"):
            if random.random() < dropped:
                layer.unlink()
        shutil.rmtree(user.folder / "out", ignore_errors=True)
        user("build", "--flavor=cpu", "--no-check", TORCHKILN_JOBS=str(jobs), PYTHONHASHSEED=str(number))
        print(sha256_file(user.folder / "out/cpu.sif"), f"{jobs} job(s), {dropped:.0%} of the layers new", flush=True)
