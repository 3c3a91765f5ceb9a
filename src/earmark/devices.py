"""Device selection, and the capabilities of a torch device."""

import platform
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from earmark.errors import EarmarkError, UsageError
from earmark.threads import map_threaded

_MAX_PARALLEL_BATCHES = 8

# Freeing one large block raises glibc's dynamic mmap threshold, so later tensors reuse heap pages
# and cause no page faults. This saves a quarter of PBSM's time. The block is never written.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve any torch device name, such as `cuda:1` or `mps`. `auto` is CUDA, or else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(
            f"Unknown device {name!r}. Give auto, cpu, cuda or another torch device, such as "
            "cuda:1 or mps."
        ) from None
    try:
        test_tensor = torch.zeros(1, device=device)
        test_tensor.cpu()
    except (RuntimeError, AssertionError, ImportError):  # the type depends on the backend
        raise EarmarkError(
            f"PyTorch cannot compute on the device {device} here. Use --device cpu."
        ) from None
    return test_tensor.device


def get_batch_size(device: torch.device) -> int:
    """Return the batch size for one-second clips. A CPU is fastest if a batch fits its cache."""
    return 16 if device.type == "cpu" else 256


def supports_graphs(device: torch.device) -> bool:
    """Whether the device has CUDA graphs and streams."""
    return device.type == "cuda"


def supports_bfloat16(device: torch.device) -> bool:
    """Whether the device has native bfloat16 arithmetic."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def use_mixed_precision(
    device: torch.device, *, enabled: bool = True
) -> AbstractContextManager[object]:
    """Return a bfloat16 autocast context, or a no-op if `device` lacks native bfloat16."""
    if not supports_bfloat16(device):
        return nullcontext()
    # A CUDA graph cannot capture autocast's cache of weights.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def describe_hardware(device: torch.device) -> str:
    """Describe the processor, for records and for cache keys of rounding-dependent results."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return f"{device.type} device of a {platform.machine()} machine"
    cpu_capability = torch.backends.cpu.get_cpu_capability()
    thread_count = torch.get_num_threads()
    threads = f"{thread_count} thread{'s' * (thread_count > 1)}"
    return f"{platform.machine()} CPU ({cpu_capability}), {threads}"


def has_free_memory(device: torch.device, size_bytes: int) -> bool:
    """Whether the device reports free memory of over four times `size_bytes`. Only CUDA does."""
    if device.type != "cuda":
        return False
    reserved_free_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 4 * size_bytes < torch.cuda.mem_get_info(device)[0] + reserved_free_bytes


@contextmanager
def use_cpu_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Generator[Result, None, None]:
    """Map a thread-safe `function` over batches, in order, with one batch per CPU worker thread.

    This is faster than intra-op parallelism on one batch. Until the last result, the caller is also
    limited to one worker's thread count, because torch's idle threads busy-wait and occupy a core.
    """
    worker_count = min(thread_count := torch.get_num_threads(), _MAX_PARALLEL_BATCHES)
    if device.type != "cpu" or worker_count == 1:
        yield from map(function, items)
        return
    is_grad_enabled = torch.is_grad_enabled()  # thread-local

    def run_in_worker(item: Item) -> Result:
        torch.get_num_threads()  # initializes a new thread with the configured count
        with torch.set_grad_enabled(is_grad_enabled):
            return function(item)

    with use_cpu_threads(thread_count // worker_count):
        yield from map_threaded(run_in_worker, items, worker_count)
