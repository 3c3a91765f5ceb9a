"""A pytest plugin that registers `sim`, a torch backend that needs no hardware.

It computes with CPU kernels, and raises a `DeviceError` where a real accelerator raises:

- An operator gets tensors from two devices. CPU scalars and CPU indices are allowed.
- A tensor is float64 or complex128, which `mps` lacks.
- A random operator gets a CPU generator. The backend has its own default generator.
- A tensor is converted to a NumPy array without a copy to the CPU.

It has two devices, and the current one is `sim:0`, so code that drops the index of `sim:1` fails.
It has no streams, graphs or bfloat16. Registration cannot be undone, so use a separate process.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

CPU = torch.device("cpu")
UNSUPPORTED_DTYPES = {torch.float64, torch.complex128}
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

operator_counts = Counter()  # calls on the backend, by operator name
raised_errors = []  # the message of each DeviceError, also of one that the product catches


class DeviceError(RuntimeError):
    """An operation that a real accelerator rejects."""

    def __init__(self, message):
        super().__init__(message)
        raised_errors.append(message)


class BackendModule:
    """`torch.sim`. Its devices share one default generator."""

    def __init__(self):
        self.generator = torch.Generator()

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return self.generator.get_state()

    def set_rng_state(self, state, device=0):
        self.generator.set_state(state)


class DeviceTensor(Tensor):
    """A tensor on `sim`, whose data is the CPU tensor `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor, device):
        if host_tensor.dtype in UNSUPPORTED_DTYPES:
            raise DeviceError(f"{device} does not support {host_tensor.dtype}")
        host_tensor = host_tensor.resolve_conj()  # the wrapper does not carry the conjugate bit
        tensor = Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            host_tensor.stride(),
            host_tensor.storage_offset(),
            dtype=host_tensor.dtype,
            device=device,
        )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, *args, **(kwargs or {}))

    def __repr__(self):
        return f"DeviceTensor({self.host_tensor!r}, {self.device})"

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, value):
        """`Module.to` assigns this to change a parameter's dtype or memory format."""
        Tensor.data.__set__(self, value)
        self.host_tensor = value.host_tensor

    def new_tensor(self, values, **options):
        """Keep the device index, which torch does by a device guard that this backend lacks."""
        return super().new_tensor(values, **{"device": self.device} | options)

    def tolist(self):
        return self.host_tensor.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise DeviceError(f"cannot convert a tensor on {self.device} to a NumPy array")
        return self.host_tensor.numpy()


def run_operator(operator, *args, **kwargs):
    """Check the placement of the arguments, run the CPU kernel and wrap its outputs."""
    name, is_random, is_mutating = get_operator_properties(operator)
    operator_counts[name] += 1
    if kwargs.get("generator") is not None:
        raise DeviceError(f"{operator} got a CPU generator for a tensor on sim")

    devices = set()
    host_args = [unwrap_tensors(value, devices) for value in args]
    host_kwargs = {key: unwrap_tensors(value, devices) for key, value in kwargs.items()}
    if name == "copy_":
        operator(*host_args, **host_kwargs)
        return args[0]
    if operator.overloadpacket in INDEXING_OPERATORS and isinstance(args[0], DeviceTensor):
        has_cpu_values = len(args) > 2 and args[2].is_cpu and args[2].dim() > 0
        devices = devices if has_cpu_values else devices - {CPU}
    if len(devices) > 1:
        raise DeviceError(f"{operator} got tensors on {' and '.join(sorted(map(str, devices)))}")

    device = kwargs.get("device") or devices.pop()
    if "device" in kwargs:
        host_kwargs["device"] = CPU
    if is_random:
        with use_backend_generator():
            result = operator(*host_args, **host_kwargs)
    else:
        result = operator(*host_args, **host_kwargs)
    if device.type == "cpu":
        return result
    result = wrap_tensors(result, torch.device("sim", device.index or 0))
    return return_and_correct_aliasing(operator, args, kwargs, result) if is_mutating else result


@cache
def get_operator_properties(operator):
    """Return the name, whether it samples, and whether it returns an argument that it mutates."""
    is_mutating = any(
        output.alias_info and output.alias_info.is_write for output in operator._schema.returns
    )
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return operator.overloadpacket.__name__, is_random, is_mutating


def unwrap_tensors(value, devices):
    """Replace device tensors by their host tensors, and add each tensor's device to `devices`."""
    if isinstance(value, DeviceTensor):
        devices.add(value.device)
        return value.host_tensor
    if isinstance(value, list | tuple):
        return [unwrap_tensors(item, devices) for item in value]
    if isinstance(value, Tensor) and value.dim() > 0:
        devices.add(CPU)
    return value


def wrap_tensors(value, device):
    if isinstance(value, list | tuple):
        return type(value)(wrap_tensors(item, device) for item in value)
    return DeviceTensor(value, device) if isinstance(value, Tensor) else value


@contextmanager
def use_backend_generator():
    """Make the CPU kernels sample from the backend's generator, and keep the CPU's state."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(torch.sim.get_rng_state())
        yield
        torch.sim.set_rng_state(torch.get_rng_state())


def copy_between_devices(source, destination, non_blocking=False):
    return run_operator(aten.copy_.default, destination, source)


def run_lstm(inputs, states, weights, *options):
    """Stand in for the fused LSTM kernel that CUDA and `mps` have, by differentiable copies."""
    if any(tensor.device != inputs.device for tensor in (*states, *weights)):
        raise DeviceError("aten.lstm got tensors on several devices")
    operator_counts["lstm"] += 1
    host_states, host_weights = ([tensor.cpu() for tensor in group] for group in (states, weights))
    outputs = aten.lstm.input(inputs.cpu(), host_states, host_weights, *options)
    return tuple(output.to(inputs.device) for output in outputs)


def run_backward_in_caller_thread(*args, **kwargs):
    """Avoid autograd's worker threads, of which a Python backend has one, for device 0."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


_setup_privateuseone_for_python_backend("sim", BackendModule())
torch.autograd._engine_run_backward = run_backward_in_caller_thread

# The registrations last as long as these objects.
FALLBACK_LIBRARY = torch.library.Library("_", "IMPL")
ATEN_LIBRARY = torch.library.Library("aten", "IMPL")
FALLBACK_LIBRARY.fallback(run_operator, "PrivateUse1")
ATEN_LIBRARY.impl("_copy_from", copy_between_devices, "PrivateUse1")
ATEN_LIBRARY.impl("lstm.input", run_lstm, "AutogradPrivateUse1")
# The default implementations resize an empty output, which a wrapper tensor does not support.
for factory in (aten.arange, aten.eye):
    for overload_name in factory.overloads():
        if not overload_name.endswith("out"):
            overload = getattr(factory, overload_name)
            ATEN_LIBRARY.impl(overload, partial(run_operator, overload), "PrivateUse1")
