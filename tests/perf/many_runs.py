"""Times `runs` among 10,000 records, which are copies of a real one. Run it in a built project:

python -m tests.perf.many_runs PROJECT
"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.user import User


def seconds(user, *arguments):
    start = time.perf_counter()
    user(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        user, folder, output = (
            User(Path(sys.argv[1]), TORCHKILN_RUNS_DIR=f"{name}/runs"),
            Path(name, "runs"),
            f"{name}/out",
        )
        said = user("run", "--writes", output, "--", "sh", "-c", 'echo made >"$0"', output).stderr
        run = re.search(r"recorded as run (\w+)", said)[1]
        record, outcome = ((folder / f"{run}.{suffix}").read_text() for suffix in ("json", "outcome"))
        for number in range(9999):
            copy = f"a{number:011x}"
            (folder / f"{copy}.json").write_text(record.replace(run, copy))
            (folder / f"{copy}.outcome").write_text(re.sub("[0-9a-f]{64}", f"{number:064x}", outcome))
        cases = {
            "runs": [],
            "runs --json": ["--json"],
            "runs ID": [run],
            "runs FILE": [output],
            "runs ID ID": [run, copy],
        }
        readings = {"--version": [seconds(user, "--version") for _ in range(5)]}
        readings |= {case: [seconds(user, "runs", *words) for _ in range(5)] for case, words in cases.items()}
        for case, times in readings.items():
            print(f"{case:<12}{statistics.median(times):6.2f} s")
