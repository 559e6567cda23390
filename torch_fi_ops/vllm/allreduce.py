"""The all-reduce of tensor parallelism, fused with the residual add and RMSNorm after it. It is opt-in."""

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from torch_fi_ops.comm import Communicator

from . import logger
from .common import MAX_ROWS, compiled_modules

_communicator: Communicator | None = None


def current() -> Communicator:
    """This worker's. A compiled graph finds it at run time, since vLLM keeps graphs on disk."""
    assert _communicator is not None
    return _communicator


def install(config: VllmConfig, model: nn.Module) -> bool:
    """Collective: every rank takes the same branches."""
    global _communicator
    group = get_tp_group()
    obstacles = {
        "there is no tensor parallelism": group.world_size == 1,
        "vLLM's compiler does not run on this model": not compiled_modules(config, model),
        "micro-batches would use it at the same time": config.parallel_config.use_ubatching,
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle is None:
        device, sizes = next(model.parameters()).device, config.model_config
        communicator = Communicator(
            MAX_ROWS, sizes.get_hidden_size(), sizes.dtype, device, group.device_group
        )
        # Without peer memory, vLLM has faster ways between GPUs than torch.distributed.
        if communicator.backend == "peer_memory" or device.type == "cpu":
            _communicator = communicator
            return True
        communicator.close()
        obstacle = "the ranks do not use peer memory"
    logger.warning("torch_fi_ops leaves the all-reduce to vLLM, because %s.", obstacle)
    return False
