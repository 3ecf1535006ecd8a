"""How often `compare` raises a false alarm, and how often it finds a real slowdown of 50%.

python -m tests.perf.compare_rates PROJECT_FOLDER SIF turns|apart [PAIRS [BUSY]]. Every run is a default `bench`.
BUSY is the share of separate runs during which another program keeps one core or two busy.
"""

import json
import random
import subprocess
import sys
from contextlib import contextmanager
from itertools import combinations, product
from pathlib import Path
from statistics import median

from tests.support.user import User
from torchkiln.results.compare import compare_results
from torchkiln.results.model import Result
from torchkiln.system.records import read_record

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

    rounds = [bench(number) for number in range(int(pairs))]
    print_rates("consecutive runs", [(a, c) for a, _, c in rounds], [(a, b) for a, b, _ in rounds])
    if how == "apart":
        plain = sorted({path for a, _, c in rounds for path in (a, c)})
        print_rates("all pairs", combinations(plain, 2), product(plain, [b for _, b, _ in rounds]))


def print_rates(title, alike, slowed):
    """Print what `compare --fail-slower 10` makes of pairs of results."""

    def compared(pairs):
        return [compare_results(*(read_record(Result, p, p.name, "") for p in pair), "A", "B") for pair in pairs]

    alike, slowed = compared(alike), compared(slowed)
    cases = {
        "itself: any workload faster or slower": [
            any(r.verdict in ("faster", "slower") for r in c.rows) for c in alike
        ],
        "itself: --fail-slower fails": [bool(each.surely_slower(10)) for each in alike],
        "slowed: matmul slower": [each.rows[0].verdict == "slower" for each in slowed],
        "slowed: --fail-slower fails": [bool(each.surely_slower(10)) for each in slowed],
    }
    for case, found in cases.items():
        print(f"{title}, {case}: {sum(found)} of {len(found)}")
    print(f"{title}, median ratio of the slowed matmul: {median(each.rows[0].ratio for each in slowed):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
