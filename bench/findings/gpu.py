"""Whether torch can use the GPU. Of the reasons why not, only the first is given."""

from __future__ import annotations

from typing import Any, Iterator

from .. import hardware
from ..facts import numbers
from . import allocation
from .case import Case, Finding

_NO_CODE = ("no kernel image", "invalid device function", "hipErrorNoBinaryForGpu")
_WRONG_LIBCUDA = ("stub library", "unsupported display driver", "forward compatibility was attempted")
_OTHER_NODE = "try another node (sbatch --exclude={}), and tell the administrators"


def judge(case: Case) -> Iterator[Finding]:
    causes = (cause(case) for cause in (_wrong_build, _no_gpu, _refusal))
    yield from [finding for finding in causes if finding][:1]
    for device in case["devices"] or ():
        yield _device(case, device)
    foreign = [gpu for gpu in case.architectures("AMD") if not hardware.runs_on(case["compiled_for"] or [gpu], gpu)]
    if case["ended"] and case.vendor == "AMD" and foreign:  # ROCm aborts where CUDA raises an error
        message = f"{case.torch} has no code for {', '.join(foreign)}: {case['ended']}"
        yield Finding("arch-not-supported", "error", message, case.better_build("AMD"))
    elif "contains more devices than" in (case["ended"] or ""):
        message = "HIP_VISIBLE_DEVICES counts within ROCR_VISIBLE_DEVICES, and names more GPUs than that leaves"
        yield Finding("gpus-hidden", "error", message, "unset HIP_VISIBLE_DEVICES")
    elif case["ended"]:
        message = f"torch stopped while using {case['trying'] or 'its device'}: {case['ended']}"
        yield Finding("device-failed", "error", message, _after_failure(case, case["ended"]))
    if case["gpu_count"]:
        yield from _driver_behind_toolkit(case)


def _wrong_build(case: Case) -> Finding | None:
    if not case.gpu_expected:
        return None
    theirs = "AMD" if case["asked"].startswith("rocm") else next(iter(case.present), None)
    if not case.vendor:
        reason = f"this node has an {theirs} GPU" if case.present else "a GPU was asked for"
        message = f"{reason}, but this is {case.torch}, and loading a cuda module will not change that"
        return Finding("cpu-only-torch", "error", message, case.better_build(theirs or "NVIDIA"))
    usable = (case.vendor in case.present or case["gpu_count"]) and not case["asked"].startswith("rocm")
    if theirs and theirs != case.vendor and not usable:
        message = f"{case.torch} is for {case.vendor} GPUs, and cannot use an {theirs} one"
        return Finding("wrong-vendor", "error", message, case.better_build(theirs))
    return None


def _no_gpu(case: Case) -> Finding | None:
    if not case["no_gpu"] or case["asked"] in ("cpu", "mps"):
        return None
    for cause in (_old_driver, _broken_driver, allocation.hidden):
        finding = cause(case)
        if finding:
            return finding
    return _no_driver(case)


def _old_driver(case: Case) -> Finding | None:
    if case.vendor != "NVIDIA":
        return None
    needed = numbers(case["torch"]["cuda"])[0]
    if not ((case.driver_cuda or needed) < needed or "too old" in case["no_gpu"] or "insufficient" in case["no_gpu"]):
        return None
    level = (case["libcuda"] or {}).get("cuda")
    has = ", ".join(filter(None, (case["nvidia"]["driver"], level and f"for CUDA {level}")))
    oldest = hardware.OLDEST_DRIVER.get(needed)
    message = f"the NVIDIA driver{f' ({has})' if has else ''} is too old for {case.torch}"
    message += f", which needs driver {oldest} or newer" if oldest else ""
    # The driver has refused this version, whatever it says of itself.
    flavor = hardware.fitting_flavor(case.architectures("NVIDIA"), min(case.driver_cuda or needed, needed - 1))
    fix = case.rebuild(flavor) if flavor else "no flavor runs under this driver; ask the administrators to upgrade it"
    return Finding("driver-too-old", "error", message, fix)


def _broken_driver(case: Case) -> Finding | None:
    said, nvidia = case["no_gpu"], case["nvidia"]
    unloadable = (case["libcuda"] or {}).get("error", "")
    if case.vendor == "AMD":
        if case["amd"]["kfd"] != "denied":
            return None
        fix = "ask the administrators to add you to the group that owns it (render or video)"
        return Finding("driver-broken", case.severity, "you may not open /dev/kfd, the way to AMD's GPUs", fix)
    if "GLIBC_" in unloadable:
        message = f"the driver's library needs a newer glibc than this image has: {unloadable}"
        return Finding("glibc-too-old", "error", message, "build on the built-in base, or on a newer --base")
    if "version mismatch" in (nvidia["smi_error"] or ""):
        message = "the NVIDIA driver's kernel module and its libraries are of different versions"
        return Finding("driver-broken", "error", message, _OTHER_NODE.format(case["host"]["name"]))
    if any(sign in said for sign in _WRONG_LIBCUDA):
        message = f"torch loaded a libcuda that is not this node's driver: {said}"
        return Finding("driver-broken", "error", message, "take stubs/ and compat/ folders out of LD_LIBRARY_PATH")
    if "unknown error" in said and not nvidia["uvm"]:
        message = "the node has not loaded NVIDIA's nvidia_uvm module, which a container cannot do"
        return Finding("driver-broken", "error", message, "outside the container, run: nvidia-modprobe -u -c=0")
    return None


def _no_driver(case: Case) -> Finding:
    nvidia, job, name = case["nvidia"], case["job"], case["host"]["name"]
    flag = "--rocm" if case.vendor == "AMD" else "--nv"
    reachable = case["amd"]["kfd"] == "open" if case.vendor == "AMD" else "error" not in (case["libcuda"] or {})
    has_gpus = case.vendor in case.present or case.allocated or (case.vendor == "NVIDIA" and nvidia["driver"])
    if job and job["elsewhere"] and not (case.allocated or case.present):
        why = f"this shell is on {name}, not on a node of job {job['id']}"
        fix = "put srun before the command"
    elif job and not (case.allocated or (job["whole_node"] and case.present)):
        why = f"job {job['id']} asked Slurm for no GPU"
        fix = "add --gres=gpu:1 and a GPU partition to the job, or: torchkiln submit --gpus 1"
    elif has_gpus and case["container"] and not reachable and not case["environment"]["driver_bound"]:
        flag, fix = _gpu_option(case["container"], case.vendor == "AMD", flag)
        why = f"the container was started without {flag}, so it cannot reach the node's GPU driver"
        if not (case.present or nvidia["driver"]):  # only Slurm says that there is a GPU
            why = f"the container was started without {flag}, or {name} has no GPU driver loaded"
    elif has_gpus or (case.vendor == "NVIDIA" and nvidia["cards"]):
        why = f"{name} should have a GPU, but its driver does not answer: {nvidia['smi_error'] or case['no_gpu']}"
        fix = _OTHER_NODE.format(name)
    else:
        why = f"{name} has no {case.vendor} GPU or driver, as is usual on a login node"
        fix = (
            f"run it in a GPU job: srun --gres=gpu:1 {f'apptainer exec {flag} IMAGE ' if case['container'] else ''}..."
        )
    return Finding("no-driver", case.severity, why, fix)


def _refusal(case: Case) -> Finding | None:
    refused = case["refused"]
    return Finding("device-missing", "error", refused["message"], refused["fix"]) if refused else None


def _device(case: Case, device: dict[str, Any]) -> Finding:
    where, failure, gpu = f"{device['id']} ({hardware.device_title(device)})", device["failure"], device["architecture"]
    if not failure:
        return Finding("device-works", "ok", f"{case.torch} runs forward and backward on {where}")
    compiled = case["compiled_for"]
    if any(sign in failure for sign in _NO_CODE) or (gpu and compiled and not hardware.runs_on(compiled, gpu)):
        detail = f": it is {gpu}, and the build is for {' '.join(compiled)}" if gpu and compiled else ""
        message = f"{case.torch} has no code for {where}{detail}"
        return Finding("arch-not-supported", "error", message, case.better_build(case.vendor or "NVIDIA"))
    if "busy or unavailable" in failure or "out of memory" in failure:
        fix = "see who holds it (nvidia-smi or amd-smi process), or ask Slurm for a GPU of your own"
        return Finding("gpu-busy", "error", f"{where} is held by another process: {failure}", fix)
    if "unsupported toolchain" in failure:
        message = f"the driver is too old to compile the code of {case.torch} for {where}"
        return Finding("driver-too-old", "error", message, case.better_build("NVIDIA"))
    return Finding("device-failed", "error", f"{where} cannot compute: {failure}", _after_failure(case, failure))


def _after_failure(case: Case, failure: str) -> str:
    if "too much memory" in failure:
        return "give the job more memory, as in --mem=16G"
    if case.vendor == "AMD" and case["container"] in ("apptainer", "singularity"):
        return "try without --rocm, which binds the host's libraries over the image's; then try another node"
    return _OTHER_NODE.format(case["host"]["name"])


def _driver_behind_toolkit(case: Case) -> Iterator[Finding]:
    driver, shipped = case["nvidia"]["driver"], hardware.TOOLKIT_DRIVER.get(case["torch"]["cuda"])
    if driver and shipped and numbers(driver) < numbers(shipped):
        message = f"driver {driver} runs {case.torch}, but is older than its toolkit ({shipped}) and may refuse its PTX"
        yield Finding("driver-behind-toolkit", "warning", message, "if torch.compile fails, build an older flavor")


def _gpu_option(runtime: str, amd: bool, flag: str) -> tuple[str, str]:
    """Return what gives this runtime's containers the GPUs, and a command with it. `flag` is Apptainer's."""
    if runtime == "enroot":
        option = "--container-mounts=/dev/kfd,/dev/dri" if amd else "NVIDIA_VISIBLE_DEVICES=all"
        return (
            option,
            f"srun {option} --container-image=IMAGE ..." if amd else f"{option} srun --container-image=IMAGE ...",
        )
    if runtime in ("docker", "podman"):
        nvidia = "--gpus all" if runtime == "docker" else "--device=nvidia.com/gpu=all"
        option = "--device=/dev/kfd --device=/dev/dri" if amd else nvidia
        return option, f"{runtime} run {option} ..."
    return flag, f"{runtime} exec {flag} IMAGE ..."
