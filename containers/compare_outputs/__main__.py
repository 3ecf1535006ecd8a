"""Compares a replay's outputs with the originals. It runs in the image, under Python 3.7 or newer.

Its argument is a JSON file with `pairs` of paths, `rtol`, `atol` and `ignore`. It prints one report for each pair.
"""

import json
import sys

from differences import Tolerance, differences
from readers import read_values

_MOST_LISTED = 10_000


def report(original, replayed, tolerance, ignore):
    try:
        values = read_values(original), read_values(replayed)
        found = list(differences(*values, tolerance, ignore))
    except Exception as error:  # any file may be damaged, or be of another kind than it seems
        return {"unreadable": str(error) or type(error).__name__}
    differing = [each for each in found if not each.pop("tolerated")]
    counts = {"compared": len(values[0]), "differing": len(differing), "tolerated": len(found) - len(differing)}
    return {**counts, "differences": differing[:_MOST_LISTED]}


def main():
    with open(sys.argv[1], "rb") as file:
        task = json.load(file)
    tolerance = Tolerance(task["rtol"], task["atol"])
    print(json.dumps([report(*pair, tolerance, task["ignore"]) for pair in task["pairs"]]))


main()
