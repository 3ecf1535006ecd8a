"""A real Slurm on loopback: two nodes, four pretend GPUs on each, and accounting if it is asked for."""

import os
import socket
import stat
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.containers import free_address, require, serving

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
FirstJobId={first_job}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16 RealMemory=16000 Gres=gpu:a100:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16 RealMemory=16000 Gres=gpu:a100:4
PartitionName=gpu Nodes=ALL Default=YES MaxTime=60 State=UP PriorityTier=2
PartitionName=spare Nodes=n2 MaxTime=60 State=UP PriorityTier=1 GraceTime=20
"""
ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={folder}/munge.sock
"""
SLURMDBD = """
AuthInfo=socket={folder}/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
CommunicationParameters=NoInAddrAny
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database}
StorageUser=root
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def _accounting_daemons(folder, conf):
    """Add accounting to the configuration, and return its two daemons."""
    require("slurmdbd", "mariadbd")
    database, address = free_address(), free_address()
    conf.write_text(conf.read_text() + ACCOUNTING.format(folder=folder, port=address[1]))
    (folder / "slurmdbd.conf").write_text(SLURMDBD.format(folder=folder, port=address[1], database=database[1]))
    (folder / "slurmdbd.conf").chmod(0o600)
    options = ["--no-defaults", "--user=root", f"--datadir={folder}/tables", "--innodb-flush-method=nosync"]
    subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, capture_output=True)
    listening = ["--bind-address=127.0.0.1", f"--port={database[1]}", f"--socket={folder}/db.sock"]
    return {
        "database": (["mariadbd", *options, *listening, "--skip-grant-tables"], database),
        "accounting": (["env", f"SLURM_CONF={conf}", "slurmdbd", "-D"], address),
    }


@contextmanager
def running_slurm(folder, accounting=False):
    require("munged", "slurmctld", "slurmd", "sbatch")
    addresses = [free_address() for _ in range(3)]
    conf = folder / "slurm.conf"
    host = socket.gethostname().partition(".")[0]
    ports = [port for _, port in addresses]
    # A job's id names its folder in /tmp and its ranks' port, so clusters that run side by side must not share ids.
    conf.write_text(CONFIGURATION.format(host=host, folder=folder, ports=ports, first_job=ports[0] * 1001))
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-3]\n")
    for number in range(4):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with_conf = ["env", f"SLURM_CONF={conf}"]
    daemons = {
        "munged": (["munged", "-F", "-f", f"--socket={folder}/munge.sock", *files], f"{folder}/munge.sock"),
        **(_accounting_daemons(folder, conf) if accounting else {}),
        "state": ([*with_conf, "slurmctld", "-D", "-c"], addresses[0]),
        "spool-n1": ([*with_conf, "slurmd", "-D", "-N", "n1"], addresses[1]),
        "spool-n2": ([*with_conf, "slurmd", "-D", "-N", "n2"], addresses[2]),
    }

    def ask(*argv):
        return subprocess.run([*with_conf, *argv], capture_output=True, text=True).stdout.split()

    with ExitStack() as stack:
        for name, (argv, address) in daemons.items():
            (folder / name).mkdir()
            family = socket.AF_UNIX if name == "munged" else socket.AF_INET
            stack.enter_context(serving(argv, folder / name, family, address))
        wait_until(lambda: set(ask("sinfo", "-ho", "%t")) == {"idle"})
        try:
            yield str(conf)
        finally:
            ask("scancel", f"--user={os.getuid()}")
            wait_until(lambda: not ask("squeue", "-h"))


UNCHECKED = ("submit", "--image", "cpu", "--no-check")


def submitted(user, *arguments, **env):
    return user(*UNCHECKED, *arguments, **env).stdout.strip()


def listed(user, number):
    return next(each for each in user.json("jobs")["jobs"] if each["id"] == number)


def log_of(user, number):
    return "".join(path.read_text() for path in user.folder.glob(f"logs/*-{number}.log"))


def await_log(user, number, text, count=1, seconds=240):
    wait_until(lambda: log_of(user, number).count(text) >= count, seconds)


def await_end(user, number):
    """Return how `jobs` lists the job once it has left the queue."""
    wait_until(lambda: not user.shell("squeue", "-h", "-j", number).stdout, 300)
    return listed(user, number)


def as_if_forgotten(user, number):
    """List a job through a Slurm that knows nothing of it."""
    for name in ("squeue", "scontrol", "sacct"):
        user.write(f".forgetful/{name}", "#!/bin/sh\n").chmod(0o755)
    jobs = user.json("jobs", PATH=f"{user.folder}/.forgetful:{os.environ['PATH']}")["jobs"]
    return next(each for each in jobs if each["id"] == number)


_PRETEND = {
    "sbatch": "echo $(($(cat last) + 1)) >next; mv next last; cat last",
    "squeue": "cat queue",
    "sacct": "cat accounted",
    "scontrol": '[ "$2" != config ] || cat config',
    "scancel": "",
    "sinfo": "",
}


def with_pretend_slurm(user):
    """Give a user Slurm's commands as scripts, for tests that need no root. They answer from the files in ../slurm."""
    folder = user.folder.parent / "slurm"
    for name, text in {
        "last": "0",
        "queue": "",
        "accounted": "",
        "asked": "",
        "config": "ClusterName = pretend",
    }.items():
        user.write(folder / name, text)
    for name, body in _PRETEND.items():
        user.write(folder / name, f'#!/bin/sh\ncd "{folder}"\necho "{name} $*" >>asked\n{body}\n').chmod(0o755)
    user.write(folder / "srun", '#!/bin/bash\nexec "${@: -3}"\n').chmod(0o755)
    user.env["PATH"] = f"{folder}:{os.environ['PATH']}"
    return user


JOB = 10_000_000 + os.getpid()  # jobs with one id would share a folder in /tmp


def with_a_pretend_node(user):
    """Give a user a pretend Slurm whose first job has the id JOB, for `run_job`."""
    with_pretend_slurm(user).write("../slurm/last", str(JOB - 1))
    return user


def run_job(user, *words, code=0, **env):
    """Submit a job and run its script here, and return its log."""
    job = user.json("submit", "--no-check", *words)
    start = ("sh", "-c", 'exec bash "$0" >>"$1" 2>&1', job["script"], job["log"])
    user.shell(*start, code=code, SLURM_JOB_ID=job["id"], SLURMD_NODENAME="n1", SLURM_CPUS_ON_NODE="2", **env)
    return (user.folder / job["log"]).read_text()
