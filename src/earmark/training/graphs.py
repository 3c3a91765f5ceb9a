"""CUDA streams and graphs for training steps. Other devices run the same steps eagerly."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from earmark.devices import supports_graphs
from earmark.progress import log_info

WARMUP_STEP_COUNT = 3  # eager steps before capture, in which cuDNN and cuBLAS initialize
VERIFIED_STEP_COUNT = 2  # the second exposes an input that was frozen at capture
MAX_UPDATE_ERROR = 0.1  # relative L2 norm; atomic additions make two eager steps differ too

StateGroups = Mapping[str, Sequence[Tensor]]


class StreamContext:
    """A stream and a random generator for one of several training jobs on a device.

    On a device without streams, it only seeds the default generator.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if supports_graphs(device) else None
        self._generator = torch.Generator(device) if self._stream else None
        self.wait_for_current_stream()

    def wait_for_current_stream(self) -> None:
        """Order this stream's next work after the work that is queued outside it."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    @contextmanager
    def activate(self, seed: int) -> Iterator[None]:
        """Queue a block's work on the stream, with random numbers from `seed`, also in a graph."""
        if not self._stream or not self._generator:
            is_cpu = self._device.type == "cpu"
            (torch.default_generator if is_cpu else torch).manual_seed(seed)
            yield
            return
        torch.default_generator.manual_seed(seed)  # LayerDrop, for one, samples on the CPU
        default = torch.cuda.default_generators[self._stream.device_index]
        outer_state = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator.manual_seed(seed))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            default.graphsafe_set_state(outer_state)


def capture_step(
    step: Callable[[], None], state: StateGroups, device: torch.device
) -> Callable[[], None]:
    """Return `step` as a `CapturedStep`, or unchanged on a device without graphs."""
    return CapturedStep(step, state, device) if supports_graphs(device) else step


class CapturedStep:
    """A training step that is replayed as a CUDA graph, which removes the kernel launch overhead.

    Each call is one step. The first replays are compared with eager steps from the same state. If
    the capture fails or a comparison does, that step and all later ones run eagerly.

    Args:
        step: Reads and writes the same tensors in every call, and never synchronizes.
        state: Every tensor that `step` updates, in groups of a similar scale.
        device: A CUDA device.
    """

    def __init__(self, step: Callable[[], None], state: StateGroups, device: torch.device) -> None:
        self._step, self._state, self._device = step, state, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream: torch.cuda.Stream | None = None
        self._call_count = 0

    @property
    def is_captured(self) -> bool:
        """Whether the next call replays a graph."""
        return self._graph is not None

    def __call__(self) -> None:
        self._call_count += 1
        is_verified = self._call_count > WARMUP_STEP_COUNT + VERIFIED_STEP_COUNT
        if self._graph and is_verified:
            self._graph.replay()
            return
        with self._use_capture_stream():
            if self._call_count == WARMUP_STEP_COUNT + 1:
                self._capture()
            if self._graph:
                self._verify_replay(self._graph)
            else:
                self._step()

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Use the caller's stream, unless it is the default stream, which cannot capture.

        cuBLAS has one workspace for each stream, so concurrent graphs need distinct streams.
        """
        current = torch.cuda.current_stream(self._device)
        if self._stream is None:
            is_default = current == torch.cuda.default_stream(self._device)
            self._stream = torch.cuda.Stream(self._device) if is_default else current
        self._stream.wait_stream(current)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def _capture(self) -> None:
        graph, random_state = torch.cuda.CUDAGraph(), torch.cuda.get_rng_state(self._device)
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                self._step()  # recorded, not run
        except RuntimeError as error:
            # Only a completed capture takes the random generator out of its capture mode.
            with warnings.catch_warnings(action="ignore"):
                reset = torch.cuda.CUDAGraph()
                reset.capture_begin()
                reset.capture_end()
            for tensors in self._state.values():
                for tensor in tensors:
                    tensor.grad = None  # recorded, so never computed
            self._disable_graph(f"its capture failed ({str(error).splitlines()[0]})")
        else:
            self._graph = graph
        torch.cuda.set_rng_state(random_state, self._device)

    def _verify_replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Take one step twice from the same state, by replay and eagerly, and keep the latter."""
        initial, random_state = _copy_state(self._state), torch.cuda.get_rng_state(self._device)
        graph.replay()
        replayed = _copy_state(self._state)
        with torch.no_grad():
            for name, tensors in self._state.items():
                for tensor, value in zip(tensors, initial[name], strict=True):
                    tensor.copy_(value)
        torch.cuda.set_rng_state(random_state, self._device)
        self._step()
        if group := find_mismatched_group(initial, self._state, replayed):
            self._disable_graph(f"it updated the {group} differently from an eager step")

    def _disable_graph(self, reason: str) -> None:
        self._graph = None
        log_info(f"Training without a CUDA graph, which is slower: {reason}.")


@torch.no_grad()
def find_mismatched_group(
    initial: StateGroups, expected: StateGroups, actual: StateGroups
) -> str | None:
    """Name a group whose `actual` update from `initial` is not within tolerance of `expected`."""
    for name, tensors in expected.items():
        if not tensors:
            continue
        before, reference, candidate = (
            torch.cat([tensor.flatten().float() for tensor in group[name]])
            for group in (initial, expected, actual)
        )
        update_norm, error_norm = (reference - before).norm(), (reference - candidate).norm()
        # A non-finite eager step is a divergence, which the training loop reports.
        if update_norm.isfinite() and not error_norm <= MAX_UPDATE_ERROR * update_norm:
            return name
    return None


def _copy_state(state: StateGroups) -> StateGroups:
    return {name: [tensor.detach().clone() for tensor in group] for name, group in state.items()}
