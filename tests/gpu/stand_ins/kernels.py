"""Compute torch's CUDA operators on the CPU, in the memory of the stand-in GPU.

Each operator first waits for the GPU's queue, so the CPU cannot run ahead past one. It refuses
tensors on different devices as torch does, and draws random numbers from the GPU's generator.
"""

import ctypes
import warnings
from contextlib import contextmanager, nullcontext

import torch

from .batch_norm import OPERATORS

# Prefixes of the operators that launch no kernel, and of those that may mix devices.
NATIVE = (
    *("empty", "resize", "set_", "view", "as_strided", "_reshape_alias", "unfold."),
    *("record_stream", "_local_scalar_dense", "is_pinned", "_pin_memory", "is_set_to"),
    *("_sparse_coo", "_efficientzero"),
)
ANY_DEVICE = ("copy_", "index.", "index_put", "_index_put", "_foreach", "_fused")
# Prefixes of those whose result the CPU needs, so that it waits for a card too.
WAITING = ("nonzero.", "masked_select", "_unique", "unique_", "equal", "bincount")

_library = torch.library.Library("aten", "IMPL")
_drain = ctypes.CDLL("libcudart.so.13").standInDrainStream


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
        for qualified in [*registered, "aten::copy_"]:
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and not f"{name}.".startswith(NATIVE):
                _library.impl(name, _kernel(name), "CUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)


def uninstall():
    """Go back to torch's own CUDA operators, whose kernels neither compute nor wait."""
    _library._destroy()


def _kernel(name):
    def run(*args, **kwargs):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        leaves = []
        _map(leaves.append, (args, kwargs))
        device = _device_of(name, leaves)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if _waits_on_a_card(name, *args, **kwargs):
            torch.cuda.current_stream().synchronize()  # For set_sync_debug_mode to see.
        _drain(ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index)))
        with torch.no_grad(), torch._C.DisableTorchFunction():
            cpu_args, cpu_kwargs = _map(_on_cpu, (args, kwargs))
            with _seeded_by_gpu(device, leaves) if is_random else nullcontext():
                result = OPERATORS.get(name, operator)(*cpu_args, **cpu_kwargs)
            originals = {}
            outputs = _outputs(operator, args, kwargs), _outputs(operator, cpu_args, cpu_kwargs)
            for original, alias in zip(*outputs, strict=True):
                originals[id(alias)] = original
                if original.shape != alias.shape:  # The operator has resized it.
                    _on_cpu(original.resize_(alias.shape)).copy_(alias)
            return _map(lambda value: _on_device(value, device, originals), result)

    return run


def _waits_on_a_card(name, /, *args, **kwargs):
    if name == "copy_":
        return args[0].is_cuda != args[1].is_cuda and not (any(args[2:]) or any(kwargs.values()))
    return f"{name}.".startswith(WAITING)


def _map(function, value):
    """torch's tree_map, which would take most of a small operator's time."""
    if isinstance(value, dict):
        return {key: _map(function, each) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        mapped = [_map(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value)


def _device_of(name, leaves):
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    devices = {each.device for each in tensors if each.is_cuda or each.dim()}
    if len(devices) > 1 and not name.startswith(ANY_DEVICE):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    devices |= {each for each in leaves if isinstance(each, torch.device)}
    gpus = (each.index for each in devices if each.type == "cuda" and each.index is not None)
    return torch.device("cuda", next(gpus, torch.cuda.current_device()))


def _outputs(operator, args, kwargs):
    """The tensors among the arguments that the operator writes to."""
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if isinstance(value, torch.Tensor):
                yield value


def _on_cpu(value):
    """An argument for the CPU's operator. A tensor keeps its memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return alias.new_empty(value.shape)
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), alias.device, storage.nbytes()
    )
    return alias.set_(memory, value.storage_offset(), value.shape, value.stride())


def _on_device(value, device, originals):
    if not isinstance(value, torch.Tensor) or id(value) in originals:
        return originals.get(id(value), value)
    moved = torch.empty_like(value, device=device)
    _on_cpu(moved).copy_(value)
    return moved


@contextmanager
def _seeded_by_gpu(device, leaves):
    given = (each for each in leaves if isinstance(each, torch.Generator))
    generator = next(given, torch.cuda.default_generators[device.index])
    with torch.random.fork_rng(devices=[]):
        position = generator.initial_seed(), generator.get_offset()
        torch.default_generator.manual_seed(hash(position) % 2**32)
        generator.set_offset(generator.get_offset() + 4)
        yield
