"""How often `compare` raises a false alarm, and how often it finds a real slowdown of 50%.

python -m tests.perf.compare_rates PROJECT_FOLDER SIF turns|apart [PAIRS [BUSY]]. Every run is a default `bench`.
BUSY is the share of separate runs during which another program keeps one core or two busy.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.support.user import User

# Each product is followed by half of another. Only the matmul workload calls torch.matmul.
SLOWDOWN = """
import importlib, os

def import_module(name, package=None, original=importlib.import_module):
    module = original(name, package)
    if name == "torch":
        importlib.import_module, matmul = original, module.matmul

        def slower(a, b, out):
            matmul(a[: len(a) // 2], b, out=out[: len(a) // 2])
            return matmul(a, b, out=out)

        module.matmul = slower
    return module

if os.environ["APPTAINER_NAME"] == "slow.sif":
    importlib.import_module = import_module
"""


@contextmanager
def neighbours(count):
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def main(folder, image, how, pairs="20", busy="0"):
    user = User(Path(folder).resolve())
    user.env["APPTAINERENV_PYTHONPATH"] = str(user.write("slow/sitecustomize.py", SLOWDOWN).parent)
    (user.folder / "slow.sif").unlink(missing_ok=True)
    (user.folder / "slow.sif").hardlink_to(user.folder / image)
    images = (image, "slow.sif", image)

    def bench(number):
        """The image, the slowed one, and the image again."""
        paths = [
            user.folder / f"rates-{how}/{2 * number + n if how == 'apart' else 3 * number + n}.json" for n in range(3)
        ]
        if how == "apart":
            for each, path in zip(images, paths, strict=True):
                if not path.exists():
                    with neighbours(random.choice([1, 2]) if random.random() < float(busy) else 0):
                        user("bench", "--image", each, "--output", path)
        elif not paths[-1].exists():
            results = user.json("bench", "--image", ",".join(images), "--output", "scratch/")
            for result, path in zip(results, paths, strict=True):
                user.write(path, json.dumps(result))
        return paths

    def compare(a, b):
        argv = [*user.program, "compare", a, b, "--fail-slower=10", "--json"]
        done = subprocess.run(argv, cwd=user.folder, capture_output=True, check=False)
        return json.loads(done.stdout), done.returncode == 7

    counts, ratios = Counter(), []
    for number in range(int(pairs)):
        before, slowed, after = bench(number)
        found, failed = compare(before, after)
        alarm = any(row["verdict"] in ("faster", "slower") for row in found["rows"])
        counts["itself: any workload faster or slower"] += alarm
        counts["itself: exit code 7"] += failed
        found, failed = compare(before, slowed)
        counts["slowed: matmul slower"] += found["rows"][0]["verdict"] == "slower"
        counts["slowed: exit code 7"] += failed
        ratios.append(found["rows"][0]["ratio"])
    for name, count in counts.items():
        print(f"{name}: {count} of {pairs}")
    print(f"median ratio of the slowed matmul: {sorted(ratios)[len(ratios) // 2]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
