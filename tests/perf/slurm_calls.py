"""Times Slurm's commands inside an image against the host's own. Run it in a built project, on a host with Slurm:

python -m tests.perf.slurm_calls PROJECT
"""

import subprocess
import sys

LOOP = """
calls=$1; shift
"$@" >/dev/null
start=$(date +%s%N)
for n in $(seq "$calls"); do "$@" >/dev/null; done
echo $((($(date +%s%N) - start) / calls / 1000))
"""
CASES = {"squeue": ["1000", "squeue"], "sbatch": ["20", "sbatch", "--hold", "--job-name=timed", "--wrap=true"]}


def milliseconds(project, *argv):
    return int(subprocess.check_output(argv, cwd=project)) / 1000


if __name__ == "__main__":
    for name, words in CASES.items():
        loop = ["sh", "-c", LOOP, "sh", *words]
        host = milliseconds(sys.argv[1], *loop)
        inside = milliseconds(sys.argv[1], sys.executable, "-m", "torchkiln", "run", "--", *loop)
        print(f"{name}: {inside:.0f} ms inside, {host:.0f} ms on the host, a mean of {words[0]} calls")
    subprocess.run(["scancel", "--name=timed"], check=True)
