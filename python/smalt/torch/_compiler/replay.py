"""mode="reduce-overhead": when to record a compiled program, and which recording to replay."""

import threading
import warnings
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from smalt import _core
from smalt.torch import current_stream, get_device_properties
from smalt.torch._compiler.program import Program
from smalt.torch._compiler.recording import Recording, storages
from smalt.torch._compiler.usage import Usage

# Each recording keeps its own activations and scratch memory.
_MOST_SIZES = 8
_MOST_RECORDINGS = 128  # One block's program may serve each layer of a model.
_MOST_IDLE_CALLS = 1024  # After these, a recording gives way to a new one.


@dataclass
class _Entry:
    sizes: Hashable
    recording: Recording
    last_call: int
    watches: list[weakref.ref[Any]]  # On the storages that it uses in place.


class Replayer:
    """A program that records itself at the second call with the same sizes, and then replays.

    Args:
        static: The positions of the inputs that should stay where they are.
        visible: How many results go to the user, if the rest are saved for a backward pass.
        forward: The pass that saves this one's inputs.
    """

    def __init__(
        self,
        program: Program,
        usage: Usage,
        static: Collection[int] = (),
        visible: int | None = None,
        forward: "Replayer | None" = None,
    ) -> None:
        self._program, self._usage = program, usage
        self._static, self._visible, self._forward = {*static, *usage.addressed}, visible, forward
        self._refusal = usage.refusal
        self._entries: list[_Entry] = []
        self._seen: dict[Hashable, None] = {}  # The oldest first.
        self._calls = 0
        self._unreplayed = 0  # Recordings since the last replay.
        self._reasons_given: set[str] = set()
        self._lock = threading.RLock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if _core.is_recording():  # The caller's own graph takes the work.
            return self._program(inputs)
        if self._refusal:
            self._explain(self._refusal)
            return self._program(inputs)
        with self._lock:
            self._calls += 1
            sizes = self._sizes(inputs)
            if recording := self._replay(sizes, inputs) or self._record(sizes, inputs):
                results = recording.results(inputs)
                inputs.clear()
                return results
        return self._program(inputs)

    def _sizes(self, inputs: list[Any]) -> Hashable:
        """All that a recording fixes and Dynamo's guards do not, but for addresses."""
        stream = current_stream(self._usage.device).stream_id
        varying = (_describe(inputs[i]) for i in self._usage.varying)
        return stream, torch.is_inference_mode_enabled(), *varying

    def _replay(self, sizes: Hashable, inputs: list[Any]) -> Recording | None:
        for entry in self._entries:
            if entry.sizes == sizes and entry.recording.serves(inputs):
                entry.last_call, self._unreplayed = self._calls, 0
                entry.recording.replay(inputs)
                return entry.recording
        return None

    def _record(self, sizes: Hashable, inputs: list[Any]) -> Recording | None:
        if not self._has_seen(sizes):
            return None
        in_place = self._choose_in_place(inputs)
        if in_place is None or not self._make_room(sizes):
            return None
        recording = Recording(self._program, inputs, in_place, self._usage.written, self._visible)
        if recording.refusal:
            self._refusal, self._entries = recording.refusal, []
            return recording
        used = (inputs[i].untyped_storage() for i in in_place if isinstance(inputs[i], Tensor))
        watches = [weakref.ref(storage, self._forget) for storage in used]
        self._entries = [*self._entries, _Entry(sizes, recording, self._calls, watches)]
        self._unreplayed += 1
        return recording

    def _has_seen(self, sizes: Hashable) -> bool:
        """A first call compiles kernels and makes plans, and its sizes may never come again."""
        if sizes in self._seen:
            return True
        self._seen[sizes] = None
        if len(self._seen) > _MOST_RECORDINGS:
            del self._seen[next(iter(self._seen))]
        return False

    def _choose_in_place(self, inputs: list[Any]) -> set[int] | None:
        """None for the backward pass of an unrecorded forward pass, whose activations move."""
        if self._forward is None:
            return self._static
        given = storages(inputs)
        for entry in self._forward._entries:
            if (saved := entry.recording.saved) <= given:
                return self._static | {i for i, x in enumerate(inputs) if storages([x]) & saved}
        return None

    def _make_room(self, sizes: Hashable) -> bool:
        if self._obstacle(sizes):
            oldest = self._calls - _MOST_IDLE_CALLS
            self._entries = [entry for entry in self._entries if entry.last_call >= oldest]
        if reason := self._obstacle(sizes):
            self._explain(reason)
        return not reason

    def _obstacle(self, sizes: Hashable) -> str:
        device = get_device_properties(self._usage.device)
        if len({sizes, *(entry.sizes for entry in self._entries)}) > _MOST_SIZES:
            return f"it has recordings for {_MOST_SIZES} other sizes or numbers; pad to fewer"
        if max(len(self._entries), self._unreplayed) >= _MOST_RECORDINGS:
            return "its parameters keep moving, or its backward passes are left waiting"
        if self._entries and 2 * _core.memory_stats(device).in_use > device.memory_bytes:
            return "it needs one more recording, and over half of the device's memory is in use"
        return ""

    def _forget(self, dead: weakref.ref[Any]) -> None:
        """A recording would otherwise keep the memory of a dead model or cache."""
        self._entries = [e for e in self._entries if all(watch is not dead for watch in e.watches)]

    def _explain(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            message = f"a compiled graph runs without being recorded, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _describe(value: Any) -> Hashable:
    """Numbers go by their text, in which NaN equals itself and the two zeros differ."""
    if not isinstance(value, Tensor):
        return repr(value)
    return repr(value.item()) if value.is_cpu else (value.shape, value.stride())
