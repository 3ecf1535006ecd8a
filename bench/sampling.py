"""What one fresh process measures."""

from __future__ import annotations

import gc
import inspect
import os
import sys
from dataclasses import dataclass
from functools import partial
from time import time
from typing import Any, Callable, Sequence

from . import devices, facts, precisions, probe, reference, timing, user_code
from .children import Tell
from .errors import BenchError
from .precisions import Precision
from .turns import Turns
from .workloads import COMPUTING, HOST_TO_DEVICE, Workload

_SECONDS_PER_DEVICE = 1.2
# Neighbours disturb a CPU, and only many samples let two separate runs be matched moment by moment.
_SECONDS_ON_A_CPU = 4.5
_ROUNDS_IN_TURNS, _ROUNDS_ON_A_CPU = 8, 3
_MOST_HALVINGS = 5


def sample(tell: Tell, device: str, gpu_ids: Sequence[int], threads: int, check: bool, turns: str, quick: bool) -> None:
    """Time every workload in this child process. Only a process that is to `check` computes the references."""
    # Only our own workloads get these. The user's step is timed under the settings that it trains with.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # it would turn fp32 into tf32
    os.environ["HIPBLASLT_ALLOW_TF32"] = "1"  # without it, ROCm ignores the switch that allows tf32
    with Turns(turns) as floor:
        torch = probe.import_torch(tell)
        if not torch:
            return
        _set_threads(torch, threads)
        tell("threads", torch.get_num_threads())
        tell("reference", reference.sample(torch.get_num_threads()))  # before torch has threads that could spin
        rows: list[dict[str, Any]] = []
        for each in probe.try_devices(tell, torch, device, gpu_ids):
            tell("trying", f"{each.id} ({each.name})")
            if each.type == "cuda":
                torch.cuda.set_device(each.id)
            # A GPU may allow only one process at a time, and has no neighbours to disturb it.
            sampler = Sampler(torch, each, check, floor if turns and each.type == "cpu" else None)
            formats = precisions.available(torch, each)
            seconds = _SECONDS_ON_A_CPU if each.type == "cpu" and not quick else _SECONDS_PER_DEVICE
            for precision in formats:
                rows += sampler.within_memory(precision, COMPUTING, seconds / len(formats))
            if each.type != "cpu":
                rows += sampler.within_memory(precisions.FP32, [HOST_TO_DEVICE], 0)
        tell("rows", rows)


def sample_step(tell: Tell, target: str, device: str, threads: int, turns: str) -> None:
    """Time the user's function. It has a process to itself, where no switch that our own workloads set can reach it."""
    with Turns(turns) as floor:
        torch = probe.import_torch(tell)
        if not torch:
            return
        _set_threads(torch, threads)
        chosen = devices.choose(torch, device)[0]
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen.id)
        try:
            step = user_code.load(target)
        except BenchError as error:
            tell("refused", [str(error), error.hint])
            return
        try:
            if "device" in inspect.signature(step).parameters:
                step = partial(step, device=chosen.id)
            sampler = Sampler(torch, chosen, False, floor if turns and chosen.type == "cpu" else None)
            [samples] = sampler.sample([step], _SECONDS_PER_DEVICE)
        except (Exception, SystemExit) as error:
            tell("ended", user_code.cause(error))
            return
        row = {"workload": target, "precision": "", "size": 0, "device": chosen.id}
        tell("rows", [{**row, **samples}])


def _set_threads(torch: Any, threads: int) -> None:
    torch.set_num_threads(threads or min(torch.get_num_threads(), facts.usable_cores()))


@dataclass(frozen=True)
class Sampler:
    torch: Any
    device: devices.Device
    check: bool
    floor: Turns | None = None

    def within_memory(
        self, precision: Precision, workloads: Sequence[Workload], seconds: float
    ) -> list[dict[str, Any]]:
        """Halve the sizes until they fit."""
        halvings = 0
        while True:
            try:
                return self._measure(precision, workloads, seconds, halvings)
            except RuntimeError as error:
                short = any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED", "can't allocate memory"))
                if not short or halvings == _MOST_HALVINGS:
                    raise
            halvings += 1
            gc.collect()
            self.torch.cuda.empty_cache()

    def _measure(
        self, precision: Precision, workloads: Sequence[Workload], seconds: float, halvings: int
    ) -> list[dict[str, Any]]:
        torch, device = self.torch, self.device
        setting, dtype = precision.switch_on(torch), getattr(torch, precision.dtype)
        usual = [each.cpu_size if device.type == "cpu" else each.gpu_size for each in workloads]
        prepared = [each.prepare(torch, size >> halvings, device.id, dtype) for each, size in zip(workloads, usual)]
        samples = self.sample([each.step for each in prepared], seconds)
        rows = []
        for number, workload in enumerate(workloads):
            size = usual[number] >> halvings
            row = {"workload": workload.name, "precision": precision.name, "size": size, "device": device.id}
            row.update({"flop": workload.products * 2 * size**3} if workload.products else {"bytes": size})
            row.update(setting=setting, shrunk_from=usual[number] if halvings else None)
            row.update(samples[number])
            # Last, because its large arrays change how the allocator serves the steps.
            if self.check:
                row.update(error=prepared[number].error(), tolerance=precision.tolerance)
            rows.append(row)
        return rows

    def sample(self, steps: Sequence[Callable[[], object]], seconds: float) -> list[dict[str, Any]]:
        """Return each step's samples, with their moments if it took turns, or on a CPU with the machine's speed."""
        synchronize = partial(self.device.synchronize, self.torch)
        if self.floor:
            return _in_turns(self.floor, steps, synchronize)
        if self.device.type != "cpu" or sys.platform != "linux":
            return [{"samples_s": each} for each in timing.sample(steps, synchronize, seconds)]
        beside = reference.Beside(self.torch.get_num_threads())
        samples = timing.sample(steps, synchronize, seconds, fewest_rounds=_ROUNDS_ON_A_CPU, around_step=beside)
        return [
            {
                "samples_s": each,
                "reference_s": [reading for reading in beside.readings[n] for _ in range(timing.SAMPLES_PER_ROUND)],
                "handover_s": beside.handover(n),
            }
            for n, each in enumerate(samples)
        ]


def _in_turns(
    floor: Turns, steps: Sequence[Callable[[], object]], synchronize: Callable[[], None]
) -> list[dict[str, Any]]:
    moments: list[float] = []

    def wait_for_a_turn() -> None:
        floor.give_way()
        moments.extend([round(time(), 3)] * timing.SAMPLES_PER_ROUND)

    # By count and not by time, so that a slower image stays in step with the others.
    samples = timing.sample(steps, synchronize, 0, fewest_rounds=_ROUNDS_IN_TURNS, before_round=wait_for_a_turn)
    return [{"samples_s": each, "sampled_at": moments} for each in samples]
