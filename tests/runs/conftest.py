import re
import shutil

import pytest

from tests.support.user import git_repository

PROGRAM = """\
import json, os, sys
import helper
os.makedirs("result", exist_ok=True)
value = helper.FACTOR * sum(map(float, open("data/numbers.txt"))) + float(os.environ.get("SHIFT", 0))
json.dump({"value": value, "run": os.environ["TORCHKILN_RUN"], "folder": os.getcwd()}, open("result/sum.json", "w"))
"""
DECLARED = ("--reads", "data", "--writes", "result")


@pytest.fixture
def author(tiny, tmp_path):
    """A user with a committed program that reads data/ and writes result/. `record` returns the id of a new run."""
    user = tiny(tmp_path / "my pro'ject")
    git_repository(user.folder, {"main.py": PROGRAM, "helper.py": "FACTOR = 1\n", ".gitignore": "data\nresult\n"})
    user.write("data/numbers.txt", "1\n2\n")

    def record(*arguments, **options):
        done = user("run", *(arguments or (*DECLARED, "--", "python", "main.py")), **options)
        return re.search(r"recorded as run (\w+)", done.stderr)[1]

    user.record = record
    yield user
    shutil.rmtree(user.folder / "out", ignore_errors=True)
