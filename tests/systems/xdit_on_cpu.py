"""What xfuser needs to run on gloo. None of it is inside the compiled model."""

from importlib.metadata import version
from unittest.mock import patch

import flash_attn
import torch
import torch.distributed as dist

IS_OLD = version("xfuser") == "0.3.3"


class _BufferedSend:
    """PipeFusion counts on a send that ends before its receive starts, as NCCL's does. gloo's would deadlock."""

    in_flight = []  # noqa: RUF012

    def __init__(self, tensor, peer, group):
        copy = tensor.clone()
        self.in_flight.append((copy, dist.isend(copy, peer, group)))

    def wait(self):
        return True


def _exchange(operations):
    return [(_BufferedSend if o.op is dist.isend else o.op)(o.tensor, o.peer, o.group) for o in operations]


def _send_onward(self, tensor):
    return _BufferedSend(tensor, self.next_rank, self.device_groups[self.rank_in_group % 2])


def start():
    """Import xfuser, join the job, and return the arguments that select flash-attn."""
    torch.cuda.synchronize = lambda device=None: None
    with patch("torch.version.cuda", "12.4"), patch("torch.cuda.get_device_name", return_value="none"):
        import xfuser.envs
    from xfuser.core.distributed import group_coordinator, init_distributed_environment

    dist.batch_isend_irecv = _exchange
    group_coordinator.PipelineGroupCoordinator._pipeline_isend = _send_onward
    if not IS_OLD:
        from xfuser.core.distributed import attention_backend

        xfuser.envs.get_torch_distributed_backend = lambda: "gloo"
        xfuser.envs.PACKAGES_CHECKER.packages_info["has_flash_attn"] = True
        attention_backend.flash_attn_func_2 = flash_attn.flash_attn_func
        # From 2.7 on, flash-attn wraps its extension in an operator, for CUDA alone.
        operator = flash_attn.flash_attn_interface._flash_attn_forward
        operator.register_kernel("cpu", operator._init_fn)
    init_distributed_environment(backend="gloo")
    return {} if IS_OLD else {"attention_backend": "flash"}
