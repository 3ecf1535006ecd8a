"""A thread in each of a job's Pythons, which notes where the main thread is, and leaves that for the watcher.

It is part of the user's process. So it imports only what is built into Python, keeps no frame alive, and gives up in
silence when anything goes wrong.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import faulthandler
import gc
import marshal
import os
import sys
from io import FileIO
from time import monotonic, time  # a program's tests may replace these in their module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_PAUSE, _SAMPLES_PER_NOTE = 0.1, 10
_OUTER_FRAMES, _INNER_FRAMES = 15, 45
# The innermost frame whose file has one of these in its path says what the main thread is doing.
_ACTIVITIES = {
    "importing": ("<frozen importlib._bootstrap",),
    "loader": ("/torch/utils/data/dataloader.py", "/torchdata/stateful_dataloader/"),
    "collective": ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py"),
    "saving": ("/torch/distributed/checkpoint/",),
}
_HELPERS = ("/torch/utils/data/", "/compile_worker/", "/multiprocessing/pool.py", "/concurrent/futures/process.py")
_known: dict[tuple[str, str], str] = {}


def activity_of(stack: list[tuple[str, int, str]]) -> str:
    """Return what a stack is doing. Its innermost frame comes first."""
    for file, _, function in stack:
        if (file, function) not in _known:
            if len(_known) > 10_000:  # generated code can have ever new names
                _known.clear()
            _known[file, function] = _activity_in(file, function)
        if _known[file, function]:
            return _known[file, function]
    return "computing"


def _activity_in(file: str, function: str) -> str:
    for activity, signs in _ACTIVITIES.items():
        if any(sign in file for sign in signs):
            return activity
    words = function.lower().split("_")
    return "saving" if "save" in words and "backward" not in words else ""


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, the innermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _innermost_frame(thread: int) -> FrameType | None:
    # Before Python 3.11.9, a collection that starts inside this call can deadlock.
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return int(distributed.get_rank())  # type: ignore[union-attr]
    except Exception:  # there is no process group, or not yet
        return -1


class Probe:
    def __init__(self, folder: str) -> None:
        self.pid, self.main = os.getpid(), _thread.get_ident()
        self.path = os.path.join(folder, str(self.pid))
        self.seconds: dict[str, float] = {}
        self.stack: list[tuple[str, int, str]] = []
        self.activity, self.trains, self.had_a_batch = "importing", False, False
        self.started = self.moved = time()
        self.workers = self.rank = self.dump = self.thread = -1
        self.wanted, self.running = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        self.wanted.acquire()
        self.running.acquire()
        # The thread inherits this mask, so that the program's signals go where they would go without it.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, set(range(1, _signal.NSIG)) - {_signal.SIGURG, 32, 33})
        try:
            _thread.start_new_thread(self.run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        atexit.register(self.stop)

    def stop(self) -> None:
        if os.getpid() == self.pid and self.wanted.locked():
            self.wanted.release()
            self.running.acquire(timeout=1)

    def run(self) -> None:
        try:
            count, before = 0, monotonic()
            while not self.wanted.acquire(timeout=_PAUSE):
                now = monotonic()
                is_due = count % _SAMPLES_PER_NOTE == 0
                self.sample(now - before, is_due)
                if not count:
                    self.prepare_dump()
                if is_due:
                    self.leave_note()
                count, before = count + 1, now
            if count:
                self.leave_note()
        except BaseException:
            pass
        finally:
            self.running.release()

    def sample(self, seconds: float, closely: bool) -> None:
        frames = _frames(_innermost_frame(self.main))
        stack = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
        if stack and stack != self.stack:
            self.stack, self.moved, self.activity = stack, time(), activity_of(stack)
            self.trains = self.trains or any(name == "backward" for _, _, name in stack[:4])
        if self.activity != "loader":
            self.had_a_batch = self.had_a_batch or self.workers >= 0
        elif closely or not self.had_a_batch:
            self.look_at_the_loader(frames)
        spent_on = "starting" if self.activity == "loader" and not self.had_a_batch else self.activity
        self.seconds[spent_on] = self.seconds.get(spent_on, 0) + seconds

    def look_at_the_loader(self, frames: list[FrameType]) -> None:
        for frame in frames:
            if frame.f_code.co_name == "__next__" and frame.f_code.co_filename.endswith("dataloader.py"):
                loader = frame.f_locals.get("self")
                self.workers = int(getattr(loader, "_num_workers", self.workers))
                self.had_a_batch = self.had_a_batch or getattr(loader, "_num_yielded", 1) > 0

    def prepare_dump(self) -> None:
        """Let the watcher ask for the stack while compiled code holds the GIL, and this thread cannot run.

        SIGURG is ignored by default, and the watcher sends none once the program has a handler of its own.
        """
        if _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL:
            self.thread = int(os.path.basename(os.readlink("/proc/thread-self")))
            self.dump = os.open(f"{self.path}.dump", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(_signal.SIGURG, self.dump, chain=True)

    def leave_note(self) -> None:
        if self.rank < 0 and self.activity != "importing":
            self.rank = _rank()
        names = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
        stack = self.stack[::-1]
        del stack[_OUTER_FRAMES:-_INNER_FRAMES]
        note = {
            "rank": self.rank if self.rank >= 0 else next((int(name) for name in names if name.isdecimal()), 0),
            "started": self.started,
            "written": time(),
            "moved": self.moved,
            "stack": stack,
            "activity": self.activity,
            "seconds": self.seconds,
            "workers": self.workers,
            "trains": self.trains,
            "has_torch": "torch" in sys.modules,
            "thread": self.thread if _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL else -1,
            "dump": self.dump,
        }
        try:
            with FileIO(f"{self.path}.part", "w") as file:
                file.write(marshal.dumps(note, 2))
            os.replace(f"{self.path}.part", f"{self.path}.note")
        except OSError:  # a full disk may have room again later
            pass


def _start(*, forked: bool = False) -> None:
    try:
        if forked:  # only multiprocessing's forks can be ranks, and not those that load data or serve a pool
            files = [frame.f_code.co_filename for frame in _frames(sys._getframe())]
            is_helper = any(sign in file for file in files for sign in _HELPERS)
            if is_helper or not any(file.endswith("/popen_fork.py") for file in files):
                return
        elif not faulthandler.is_enabled():
            faulthandler.enable(2)  # so that a segmentation fault leaves its Python line in the log
        Probe(os.environ["TORCHKILN_WATCH"]).start()
    except Exception:
        pass


def _excuse_our_thread() -> None:
    """Keep Python from warning of a fork among threads, if ours is the only other one."""
    try:
        if len(os.listdir("/proc/self/task")) == 2:
            import warnings

            warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
    except Exception:
        pass


if __name__ == "_torchkiln_probe":
    _start()
    os.register_at_fork(after_in_child=lambda: _start(forked=True))
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_excuse_our_thread)
