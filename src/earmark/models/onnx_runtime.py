"""Lazy import of onnxruntime, with telemetry disabled, a memory limit and timeouts."""

import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from importlib import import_module
from threading import Thread
from types import ModuleType

MAX_ARENA_BYTES = 2**33

_CANCEL_TIMEOUT_S = 2.0


def import_onnxruntime() -> ModuleType:
    """Return the module. Call this before any package that imports it by itself."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Earmark works offline
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


@cache
def limit_arena() -> None:
    """Bound the tensors of all sessions that set `session.use_env_allocators`, taken together."""
    ort = import_onnxruntime()
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": MAX_ARENA_BYTES}))


def call_with_timeout[T](
    function: Callable[[], T], cancel: Callable[[], None], timeout_s: float
) -> T:
    """Return `function()`, which runs on another thread so that this one can handle Ctrl-C.

    After a timeout or an interrupt, `cancel` is called. ONNX Runtime checks only between
    nodes, so the thread is a daemon, which cannot keep the process alive.

    Raises:
        TimeoutError: `function` has not returned within `timeout_s`.
    """
    future: Future[T] = Future()

    def set_outcome() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = Thread(target=set_outcome, daemon=True)
    try:
        thread.start()
        return future.result(timeout_s)
    finally:
        if not future.done():
            cancel()
            wait([future], _CANCEL_TIMEOUT_S)
