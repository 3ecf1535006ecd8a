"""`python as_mapped_root.py CMD...`: root runs CMD in a user namespace in which every id is itself.

Apptainer builds only with every capability, and root in a CI container lacks some. It has them all in a
namespace of its own; `unshare -r` would do, but it maps a single id, too few for a Debian image.
"""

import ctypes
import os
import sys
from pathlib import Path

_NEW_USER_NAMESPACE = 0x10000000
# Apptainer takes a map of all 2**32 ids to mean that it is in no namespace.
_MOST_IDS = 1 << 31


def main(argv: list[str]) -> None:
    waiting, signal = os.pipe()
    own_process = Path("/proc", str(os.getpid()))
    # Only a process outside the namespace may map more than one id.
    if (mapper := os.fork()) == 0:
        os.close(signal)
        if os.read(waiting, 1):
            for name in ("uid_map", "gid_map"):
                ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
                lines = (f"{first} {first} {min(int(count), _MOST_IDS)}\n" for first, _, count in ranges)
                (own_process / name).write_text("".join(lines))
        os._exit(0)
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER_NAMESPACE):
        sys.exit(f"cannot create a user namespace: {os.strerror(ctypes.get_errno())}")
    os.write(signal, b"!")
    os.waitpid(mapper, 0)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(sys.argv[1:])
