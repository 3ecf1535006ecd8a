"""How build time grows with the number of packages: python -m tests.perf.many_packages

The packages are made-up wheels of equal size, from a loopback index. The cache starts with no layers.
"""

import random
import shutil
import tempfile
import time
from pathlib import Path

from tests.support.server import Server
from tests.support.user import User
from tests.support.wheels import torch_family, wheel

with tempfile.TemporaryDirectory() as folder, Server() as index:
    user = User(Path(folder, "project"), TORCHKILN_CACHE=Path(folder, "cache"), TORCHKILN_TORCH_INDEX=index.url)
    for made in torch_family("cpu", "2.5.1", 311):
        index.publish("/cpu", *made)
    for number in range(400):
        files = {
            f"p{number}/m{n}.py": f"DATA = {random.Random(number + n).randbytes(20_000).hex()!r}" for n in range(25)
        }
        index.publish("/simple", *wheel(f"p{number}", "1.0", files=files))
    for count in (40, 400):
        lines = [f"--extra-index-url {index.url}/simple", "torch", *(f"p{number}" for number in range(count))]
        user.write("requirements.txt", "\n".join(lines))
        user("lock", "--flavor", "cpu")
        shutil.rmtree(Path(folder, "cache/layers"), ignore_errors=True)
        start = time.perf_counter()
        [built] = user.json("build", "--flavor", "cpu", "--no-check")["builds"]
        print(f"{count} packages: {time.perf_counter() - start:.1f} s, {built['bytes'] / 1e6:.0f} MB")
