"""Recording in the shape of `torch.cuda.graph`."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from smalt import _core

_pools = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """A token for `graph`'s `pool`. It has no effect: each graph keeps its own memory."""
    return 0, next(_pools)


class SmaltGraph:
    """Work that `graph` has captured, as in a `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self._capture = ExitStack()
        self._recorder: _core.Recorder | None = None
        self._captured: tuple[_core.Graph, torch.Stream] | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """From now on, this thread's work on the device is noted instead of done."""
        from smalt._graph_torch import watching

        if self._recorder or self._captured:
            raise RuntimeError("this graph has a capture already; call reset(), or make another")
        _core.refuse_if_recording("it captures a graph of its own; capture one at a time")
        with ExitStack() as capture:
            for generator in torch.get_device_module("smalt").default_generators:
                capture.callback(generator.set_state, generator.get_state())
            recorder = capture.enter_context(closing(_core.Recorder(_core.RecorderMode.defer)))
            self._stream = torch.accelerator.current_stream()
            torch.empty(1, device="smalt")  # Replays go to the first stream that is used.
            capture.enter_context(watching(recorder))
            self._capture, self._recorder = capture.pop_all(), recorder

    def capture_end(self) -> None:
        """Ends the capture. None of its work has been done."""
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            raise RuntimeError("this graph is not capturing; call capture_begin() first")
        with self._capture:
            self._captured = recorder.finish(), self._stream

    def replay(self) -> None:
        """Does the work on the captured tensors, in order with the current stream."""
        if self._captured is None:
            raise RuntimeError("this graph has no capture; make one with torch.smalt.graph")
        graph, home = self._captured
        current = torch.accelerator.current_stream(home.device_index)
        if current == home:
            graph.replay()
            return
        home.wait_stream(current)
        try:
            graph.replay()
        finally:
            current.wait_stream(home)

    def reset(self) -> None:
        """Drops the capture, and the memory that it keeps."""
        self._capture.close()
        self._recorder = self._captured = None

    def pool(self) -> tuple[int, int]:
        """As `graph_pool_handle`."""
        return self._pool


@contextmanager
def graph(
    smalt_graph: SmaltGraph,
    pool: object = None,
    stream: torch.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Captures a block's work on the device, without doing it, for `smalt_graph.replay()`.

    Raises:
        RuntimeError: The block did something that a replay could not, such as reading a result.
    """
    with stream or torch.accelerator.current_stream():
        smalt_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            smalt_graph.reset()
            raise
        smalt_graph.capture_end()
