"""The parts besides attention: which are on, and how they get into a model.

vLLM's registries of layers act on every engine, and must be filled before the back end is known. So the
parts go in through the model's `ModelState`, which vLLM builds between loading and compiling.
To add a part, give `PARTS` a function that changes the model and says whether it found anything to replace.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls
from vllm.v1.worker.gpu.model_states.interface import ModelState

from ..version import __version__
from . import allreduce, fusion, linear, logger, rope, router, sampler
from .common import BaseBackend

PARTS: dict[str, Callable[[VllmConfig, nn.Module], bool]] = {
    "linear": linear.install,
    "norm": fusion.has_norms,
    "rope": rope.install,
    "router": router.install,
    "sampler": sampler.applies,
    "allreduce": allreduce.install,
}
_OPT_IN = {"allreduce"}  # Its kernels have not run over NVLink.

_hook: RemovableHandle | None = None
_models: list[nn.Module] = []


def wanted(config: VllmConfig) -> list[str]:
    """The parts that `--additional-config '{"torch_fi_ops": {"linear": false}}'` leaves on."""
    extra = config.additional_config
    switches = extra.get("torch_fi_ops", {}) if isinstance(extra, dict) else {}
    if not isinstance(switches, dict) or not all(
        name in PARTS and isinstance(on, bool) for name, on in switches.items()
    ):
        raise ValueError(
            f"torch_fi_ops in --additional-config is {switches!r}, but must map some of "
            f"{', '.join(PARTS)} to true or false"
        )
    return [name for name in PARTS if switches.get(name, name not in _OPT_IN)]


def install_after_loading() -> None:
    """Called as an attention layer is built. The model around it shows itself when it adopts a submodule."""
    global _hook
    if _hook is None:
        _hook = register_module_module_registration_hook(_offer_model_state)


def _offer_model_state(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if hasattr(parent, "compute_logits") and not any(parent is model for model in _models):
        _models.append(parent)
        vars(parent).setdefault("get_model_state_cls", functools.partial(_model_state_class, parent))


def _model_state_class(model: nn.Module) -> type:
    """vLLM's hook. Puts `InstallsParts` on top of the class that the model would have had."""
    global _hook
    assert _hook is not None
    _hook.remove()
    _hook = None
    while _models:
        attributes = vars(_models.pop())
        if getattr(attributes.get("get_model_state_cls"), "func", None) is _model_state_class:
            del attributes["get_model_state_cls"]

    config = get_current_vllm_config()
    base = resolve_model_state_cls(config, model)
    # An engine that failed to start leaves the hook to the next, which may not have asked for us.
    backends = (getattr(module, "attn_backend", None) for module in model.modules())
    asked = any(isinstance(backend, type) and issubclass(backend, BaseBackend) for backend in backends)
    return type(base.__name__, (InstallsParts, base), {}) if asked else base


def _warn_of_chunks(config: VllmConfig) -> None:
    """Only dense attention on compute capability 9.0 gives a token the same bits in any chunk."""
    cuts = config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    exempt = current_platform.is_device_capability(90) and not config.model_config.use_mla
    if envs.VLLM_BATCH_INVARIANT and cuts and not exempt:
        logger.warning(
            "Under VLLM_BATCH_INVARIANT, torch_fi_ops' last bits still depend on where a prompt is cut. "
            "To rule that out, add --no-enable-chunked-prefill --no-enable-prefix-caching."
        )


class InstallsParts(ModelState):
    def __init__(self, vllm_config: VllmConfig, model: nn.Module, *args: Any) -> None:
        super().__init__(vllm_config, model, *args)
        self.parts: list[str] = []
        for name in wanted(vllm_config):
            # A norm is ours only where it joins a linear layer of ours.
            if (name != "norm" or "linear" in self.parts) and PARTS[name](vllm_config, model):
                self.parts.append(name)
        fusion.install(vllm_config, model, self.parts)
        others = [name for name in PARTS if name not in self.parts]
        logger.info(
            "torch_fi_ops %s runs: %s. Left to vLLM: %s.",
            *(__version__, ", ".join(["attention", *self.parts]), ", ".join(others) or "no part"),
        )
        _warn_of_chunks(vllm_config)

    def prepare_inputs(self, *args: Any) -> Any:
        if "allreduce" in self.parts:  # A graph's replay cannot report that a rank has timed out.
            allreduce.current().check()
        return super().prepare_inputs(*args)

    def custom_sampler(self, vllms: Any) -> tuple[Any, Any] | None:
        if (models_own := super().custom_sampler(vllms)) or "sampler" not in self.parts:
            return models_own
        return sampler.install(vllms), None
