"""Hash the source of a user-defined class, for cache keys and for upload to cluster workers."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.metadata import packages_distributions, version
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch

_DATA_SUFFIXES = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".npy",
    ".npz",
    ".pt",
    ".pth",
    ".safetensors",
    ".onnx",
)
_LIBRARY_DIRECTORIES = tuple(
    {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
)


def compute_user_code_key(cls: type) -> str | None:
    """Hash the module of `cls` and the user modules that it imports, on disk and in memory.

    Installed libraries contribute their versions. The in-memory state is included because a running
    program may have changed a constant, or may not have reloaded an edited file.

    Returns:
        None for a class defined in a script, notebook or function, whose dependencies are unknown.
    """
    module = sys.modules.get(cls.__module__)
    if cls.__module__ in ("__main__", "__mp_main__") or "<" in cls.__qualname__:
        return None
    if not (module and _get_module_file(module)):
        return None
    modules, libraries = _find_dependencies(module)
    parts: list[object] = [cls.__qualname__, [_get_version(name) for name in sorted(libraries)]]
    for dependency in modules:
        parts += [
            dependency.__name__,
            _read_source(dependency),
            _fingerprint_members(dependency, dependency.__name__),
        ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read_user_sources(cls: type) -> dict[str, bytes]:
    """Return the source of each non-installed module that `cls` depends on, by relative path."""
    module = sys.modules.get(cls.__module__)
    if not (module and _get_module_file(module)):
        return {}
    user_modules = (
        dependency for dependency in _find_dependencies(module)[0] if not _is_installed(dependency)
    )
    return {_get_relative_path(dependency): _read_source(dependency) for dependency in user_modules}


def compute_fingerprint(value: object, depth: int = 6) -> object:
    """Return a comparable summary of a constant. An audio or weights path gives its file's hash."""
    if isinstance(value, str | Path):
        is_data_path = str(value).lower().endswith(_DATA_SUFFIXES) and os.access(value, os.R_OK)
        return hash_file(Path(value)) if is_data_path and Path(value).is_file() else str(value)
    if isinstance(value, torch.Tensor):
        return compute_fingerprint(value.detach().cpu().to(torch.complex128).numpy())
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple | list | dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return [compute_fingerprint(item, depth - 1) for item in items]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, compute_fingerprint(value.co_consts)
    return value if isinstance(value, bytes | int | float | complex) else None


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint_members(owner: object, module: str) -> list[object]:
    """Fingerprint the in-memory constants, functions and classes of a module or class."""
    members: list[object] = []
    for name, value in vars(owner).items():
        if isinstance(value, FunctionType) and value.__module__ == module:
            members.append((name, compute_fingerprint((value.__code__, value.__defaults__))))
        elif isinstance(value, type) and value.__module__ == module:
            if isinstance(owner, ModuleType):
                members.append((name, _fingerprint_members(value, module)))
        elif not name.startswith("__") and (fingerprint := compute_fingerprint(value)) is not None:
            members.append((name, fingerprint))
    return members


def _find_dependencies(start: ModuleType) -> tuple[list[ModuleType], set[str]]:
    """Return the user modules that `start` imports transitively, and the libraries' names."""
    package = start.__name__.partition(".")[0]
    modules, libraries, pending = {start.__name__: start}, set(), [start]
    while pending:
        module = pending.pop()
        for name in (module.__name__.rpartition(".")[0], *_list_imports(module)):
            top_level_name = name.partition(".")[0]
            if name in modules or top_level_name in ("earmark", "", *sys.stdlib_module_names):
                continue
            if not (imported := sys.modules.get(name) or _find_unimported_module(name)):
                continue
            if _is_installed(imported) and top_level_name != package:
                libraries.add(top_level_name)
            elif _get_module_file(imported):
                modules[name] = imported
                pending.append(imported)
    return [modules[name] for name in sorted(modules)], libraries


def _find_unimported_module(name: str) -> ModuleType | None:
    """Locate a lazily imported module on `sys.path`, without executing it."""
    for directory in sys.path:
        stem = Path(directory, *name.split("."))
        for file in stem.with_suffix(".py"), stem / "__init__.py":
            if file.is_file():
                module = ModuleType(name)
                module.__file__ = str(file)
                return module
    return None


def _list_imports(module: ModuleType) -> Iterator[str]:
    package = module.__name__ if _is_package(module) else module.__name__.rpartition(".")[0]
    for node in _parse_imports(_read_source(module)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif package or not node.level:
            yield (base := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{base}.{alias.name}" for alias in node.names)


@lru_cache(256)
def _parse_imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # a compiled module, or a file that is being edited
        return []
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _get_module_file(module: ModuleType) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name and Path(name).is_file() else None


def _read_source(module: ModuleType) -> bytes:
    return file.read_bytes() if (file := _get_module_file(module)) else b""


def _get_relative_path(module: ModuleType) -> str:
    return module.__name__.replace(".", "/") + ("/__init__.py" if _is_package(module) else ".py")


def _is_package(module: ModuleType) -> bool:
    return (file := _get_module_file(module)) is not None and file.stem == "__init__"


def _is_installed(module: ModuleType) -> bool:
    return (file := _get_module_file(module)) is not None and any(
        map(file.is_relative_to, _LIBRARY_DIRECTORIES)
    )


@cache
def _get_version(library: str) -> tuple[str, ...]:
    declared_version = getattr(sys.modules.get(library), "__version__", None)
    names = () if declared_version else _get_distributions().get(library, ())
    return library, str(declared_version), *map(version, names)


_get_distributions = cache(packages_distributions)
