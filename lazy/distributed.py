"""Several processes, with the names and arguments of `torch.distributed`. Start them with `mpiexec`.

Under `mpiexec`, importing this sets RANK, LOCAL_RANK and WORLD_SIZE in the environment, as `torchrun` does.
"""

from lazygrad._absent import lookup
from lazygrad.nn._process_group import (
    ReduceOp,
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    destroy_process_group,
    export_ranks,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)

__all__ = [
    "ReduceOp", "all_gather", "all_reduce", "barrier", "broadcast", "destroy_process_group", "get_rank",
    "get_world_size", "init_process_group", "is_available", "is_initialized",
]  # fmt: skip

export_ranks()

__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
