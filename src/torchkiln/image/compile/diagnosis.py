"""Finding the first real error in a build's log, and its usual cause."""

import re

_COMPILER_ERROR = re.compile(
    r"^.*(:\d+|\(\d+\)|cc1\w*|g\+\+|gcc): (fatal |catastrophic )?error.*"
    r"|^(nvcc|ptxas).* (fatal|error).*|^.*ld: cannot find.*|^Killed$",
    re.MULTILINE,
)
_PYTHON_ERROR = re.compile(r"(?m)^(?:[\w.]*(?:Error|Exception)|error|CMake Error)\b.*")
_CONTEXT = 4
# The first pattern that the error matches gives the hint.
_CAUSES = {
    r"Killed|out of memory|virtual memory exhausted": (
        "the compiler ran out of memory: set MAX_JOBS=1, or build in a job that has more"
    ),
    r"No space left": "the disk is full: TORCHKILN_CACHE moves the working space",
    r"may not use the network|Connection refused|ProxyError|URLError": (
        "it downloads something while it builds, which a lock cannot hold: add what it needs to the spec, "
        "or name a wheel of it by its address"
    ),
    r"(?i)Unsupported gpu architecture|Unknown CUDA arch|requires \.target sm_|not supported for sm_": (
        "its code, this nvcc or this torch does not support one of the GPUs: choose others with --gpu-arch"
    ),
    r"THC/|\bTHC\w+|AT_CHECK|DeprecatedTypeProperties|member.*\b(at|c10|torch)\b|\b(at|c10)\b.*no member": (
        "its code is written for another torch: pin the torch of its time, or take a later version of it"
    ),
    r"CUDA_HOME|(?i:nvcc).*not found|(?i:cuda) is not avail": "it needs a CUDA flavor; `torchkiln flavors` lists them",
    r"(glm|cutlass|cute|third_party)/.*No such file": "a git submodule is missing: git submodule update --init",
    r"\.h\w*: No such file|cannot find -l": "a header or a library is missing: add its conda-forge package to the spec",
    r"No module named": "its setup.py imports a package that it does not declare: add that package to the spec",
}
_OTHERWISE = (
    "mend the source if it is yours; otherwise pin a version that has a wheel, or that suits this torch and Python"
)


def has_compiler_error(log: str) -> bool:
    return bool(_COMPILER_ERROR.search(log))


def first_error(log: str) -> tuple[str, str]:
    """Return the lines that explain a failure, and a hint. What follows a compiler's error is only its echo."""
    own = log.rpartition("error: Failed to build")[0] or log  # uv adds its own account at the end
    found = _COMPILER_ERROR.search(own) or next(reversed(list(_PYTHON_ERROR.finditer(own))), None)
    lines = own[found.start() :].splitlines()[:_CONTEXT] if found else log.splitlines()[-15:]
    lines = [line[:300] for line in lines if not re.match(r"\[\d+/\d+\] |\W*$", line) or "^" in line]
    excerpt = "\n".join(lines)
    return excerpt, next((hint for sign, hint in _CAUSES.items() if re.search(sign, excerpt)), _OTHERWISE)
