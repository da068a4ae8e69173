"""The table of features that rest on private names of torch, and which of them this torch has.

Importing this loads no torch. Asking about a feature imports the modules that it names.
"""

import functools
import inspect
import pkgutil
import re
from enum import Enum

_DDP = "torch.nn.parallel:DistributedDataParallel"
_OWN_DDP = "wrap_model returns torch's own DistributedDataParallel, without shared memory or timing"


class Feature(Enum):
    """A feature: what the user loses without it, and then the names that it needs.

    A name is written "module:attribute.attribute". A function's may end in "(a, b)", the
    parameters that we pass or read by name, or in "[a, b]", attributes that its code must use,
    which is how those of instances are checked. In "x | y", either will do.
    """

    GROUP_LIST = (
        "process groups keep their sockets and threads until the process exits",
        "torch.distributed.distributed_c10d:_world.pg_map",
    )
    CHECKPOINT_INDEX = (
        "a Checkpointer refuses to save and to restore",
        "torch.serialization:_get_layout",
        "torch.distributed.checkpoint.filesystem:_StorageInfo(relative_path)",
        "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
    )
    FLIGHT_RECORDER = (
        "stall reports come from stacks alone, and miss waits in backward and on a device",
        " | ".join(
            f"torch._C._distributed_c10d:_dump_{name}_trace" for name in ("fr", "nccl", "xccl")
        ),
        "torch.distributed.distributed_c10d:_world.pg_names",
        "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    )
    RECORDER_SERVER = (
        "a rank that holds the GIL while it waits is not seen to wait",
        "torch._C._distributed_c10d:_WorkerServer",
    )
    GROUP_HOOK = (
        "a script's own groups time out during a pause in the debugger, and can hang at its exit",
        "torch.distributed.distributed_c10d:_new_process_group_helper"
        "(global_ranks_in_group, store, group_name, timeout)",
    )
    OWN_PORT = (
        "a script that sets its own MASTER_PORT waits for a store that nobody hosts",
        "torch.distributed.rendezvous:_create_c10d_store(hostname, port)",
    )
    COMPILER_PRELOAD = (
        "each rank's first optimizer takes longer to build",
        "torch._dynamo.config:debug_dir_root",
    )
    GROUP_TIMEOUT = (
        "ranks of one host use Gloo in place of shared memory and Unix sockets",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroupGloo.Options._timeout"
        " | torch.distributed:ProcessGroupGloo._Options._timeout",
    )
    REDUCER_CONTROL = (
        f"{_OWN_DDP}, and a resumed run's first step may round differently",
        f"{_DDP}.__init__[_module_parameters, _has_rebuilt_buckets, _use_python_reducer]",
        f"{_DDP}.__init__[_delay_all_reduce_params, _ddp_params_and_buffers_to_ignore]",
        f"{_DDP}.forward[_pre_forward, _post_forward, _delay_all_reduce_all_params]",
        f"{_DDP}.forward[_run_ddp_forward]",
        "torch.autograd:_profiler_enabled",
        f"{_DDP}._pre_forward[_join_config]",
        f"{_DDP}._post_forward[_static_graph_delay_allreduce_enqueued]",
        f"{_DDP}._ddp_init_helper"
        "(parameters, expect_sparse_gradient, param_to_name_mapping, static_graph)",
        f"{_DDP}._build_params_for_reducer",
        f"{_DDP}._build_debug_param_to_name_mapping(parameters)",
        f"{_DDP}._check_comm_hook(hook)",
        "torch.distributed:_register_comm_hook",
        "torch.distributed:Reducer._check_reducer_finalized",
        "torch.distributed:Reducer._get_zeros_like_grad_buckets",
        "torch.distributed:Reducer._rebuild_buckets",
        "torch.distributed:Reducer._remove_autograd_hooks",
        "torch.distributed:Reducer._set_optimizer_in_backward",
        "torch.distributed:Reducer._set_static_graph",
        "torch.distributed:Reducer.get_backward_stats",
        "torch.distributed:Reducer.prepare_for_backward",
    )
    BACKWARD_CALLBACK = (
        _OWN_DDP,
        "torch.autograd:Variable._execution_engine.queue_callback",
        "torch:_C._current_autograd_node",
    )
    VIEW_BASE = (f"{_OWN_DDP}, and FSDP copies the output of each block", "torch:Tensor._base")
    STORAGE_USERS = (
        "a bucket that is reduced through shared memory during backward costs an extra copy, and "
        "autosave reads all weights on the CPU at each call",
        "torch:_C._storage_Use_Count",
        "torch:UntypedStorage._cdata",
    )
    MODEL_WRAPPERS = (
        "names and checkpoint keys keep the prefixes of torch.compile and checkpoint_wrapper",
        "torch._dynamo.eval_frame:OptimizedModule.__init__[_orig_mod]",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:"
        "ActivationWrapper.__init__[_checkpoint_wrapped_module]",
    )
    BATCHNORM_BASE = (
        "only torch's four BatchNorm classes and their subclasses are synchronised",
        "torch.nn.modules.batchnorm:_BatchNorm",
    )
    UNSAVED_BUFFERS = (
        "under FSDP, buffers with persistent=False are broadcast at each forward too",
        "torch.nn:Module.register_buffer[_non_persistent_buffers_set]",
    )
    TENSOR_VERSION = (
        "a checkpoint misses waiting gradients that were zeroed in place, not set to None",
        "torch:Tensor._version",
    )
    FSDP_GRADIENTS = (
        "under FSDP, a save between the batches of one update under no_sync is refused",
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.__init__[_fsdp_param_group]"
        " | torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.__init__[_fsdp_param_groups]",
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.to_accumulated_grad_if_needed"
        "[_unsharded_param, unsharded_accumulated_grad]"
        " | torch.distributed.fsdp._fully_shard._fsdp_param_group:"
        "FSDPParamGroup._get_unsharded_grad_to_reduce[unsharded_param, grad]",
    )
    LOSS_GRAPH = (
        "ranks are weighed by their samples alone, also in a mean over tokens",
        "torch:_C._functions.MeanBackward0._saved_self_sym_numel",
        "torch:_C._functions.NllLossBackward0._saved_total_weight",
        "torch:_C._functions.DivBackward0._saved_other",
    )
    FUNCTION_MODES = (
        "a Dice loss, or another function of sums over the batch, takes each rank's own sums",
        "torch:_C._len_torch_function_stack",
        "torch:_C._pop_torch_function_stack",
        "torch:_C._push_on_torch_function_stack",
    )
    COMPILED_GRAPHS = (
        "in compiled code, a Dice loss, a statistic across samples and a single random number are "
        "each rank's own",
        "torch._dynamo.convert_frame:_compile(code, globals)",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler(gm)",
        "torch._dynamo.output_graph:graph_break_reasons",
        "torch._subclasses:FakeTensorMode(allow_non_fake_inputs, shape_env)",
    )
    SHARDED_DRAWS = (
        "on CPU, ranks that were seeded alike initialise equal shards, and torch warns of it",
        "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers",
    )
    TENSOR_HOOKS = (
        "under FSDP, hooks on parameters do not run, and changes in place are noticed less often",
        "torch:Tensor._backward_hooks",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch:Tensor._version",
    )
    AUTOGRAD_COUNTER = (
        "a loader that is saved between two optimizer steps may repeat a batch after the resume",
        "torch.autograd:_get_sequence_nr",
    )

    __hash__ = object.__hash__  # Enum's own runs in Python, and each step asks for features.

    def __init__(self, loss: str, *needs: str) -> None:
        self.loss = loss
        self.needs = needs

    @property
    def title(self) -> str:
        """The name in a sentence, as in "flight recorder"."""
        return self.name.lower().replace("_", " ")


def available(feature: Feature) -> bool:
    """Whether this torch has all that `feature` needs. Only the first call looks."""
    return not lacking(feature)


@functools.cache
def lacking(feature: Feature) -> tuple[str, ...]:
    """The names that `feature` needs and this torch lacks."""
    return tuple(need for need in feature.needs if not any(map(_exists, need.split(" | "))))


def missing() -> list[Feature]:
    """The features that this torch cannot offer. This imports much of torch."""
    return [feature for feature in Feature if not available(feature)]


def _exists(need: str) -> bool:
    name, *listed = re.split(r"[(\[]|, ", need.rstrip(")]"))
    try:
        found = pkgutil.resolve_name(name)
        if need.endswith("]"):
            return {*listed} <= {*inspect.unwrap(found).__code__.co_names}
        return not listed or {*listed} <= {*inspect.signature(found).parameters}
    except Exception:  # noqa: BLE001 (a module of a changed torch may raise anything on import)
        return False
