"""The attention function. A dense `[B, H, S, D]` cache is a paged one with a page of S keys per request."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_fi_ops as fi

from ._mask import check_mask, read_mask

NAME = "torch_fi_ops"


class Workspaces:
    """One model's workspace on each device that it has run on, since it may move after it was patched."""

    def __init__(self) -> None:
        self.by_index: dict[int | None, fi.Workspace] = {}

    def on(self, device: torch.device) -> fi.Workspace | None:
        """None if there is none yet and a graph is being built, which must not own it."""
        if device.index not in self.by_index:
            if torch.compiler.is_compiling():
                return None
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
                self.by_index[device.index] = fi.Workspace(device)
        return self.by_index[device.index]


def refuse_training(module: nn.Module, *tensors: Tensor) -> None:
    """Our results are detached, so a backward pass would succeed and miss most of the gradient."""
    if module.training:
        raise ValueError("torch_fi_ops: a patched model cannot train, but is in training mode: call eval()")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "torch_fi_ops: a patched model has no gradients, but they are being recorded: "
            "run it under torch.no_grad() or torch.inference_mode()"
        )


def check_call(module: Any, mask: object, options: dict[str, Any]) -> Tensor:
    """Refuses what can be told before the cache is written, and returns the mask."""
    if options.get("output_attentions", module.config.output_attentions):
        raise ValueError("torch_fi_ops: output_attentions is not supported: the weights are never stored")
    if not module.is_causal or options.get("is_causal") is False:
        raise ValueError("torch_fi_ops: is_causal is False, but only causal attention is supported")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("torch_fi_ops: cu_seq_lens_q was given, but packed sequences are not supported")
    return check_mask(mask)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, tokens, D]` and returns `[B, tokens, H, Dv]`, as transformers' own functions do."""
    if not hasattr(module, "fi_workspaces"):
        raise ValueError(
            f"torch_fi_ops: this {type(module).__name__} was not patched, though its config selects "
            f"{NAME!r}. Call patch() on its model, or give each model a config of its own."
        )
    refuse_training(module, query, key, value, *([] if s_aux is None else [s_aux]))
    requests = read_mask(check_call(module, attention_mask, options), key.shape[0], key.shape[2])
    # Every request has the same number of queries, which `paged_decode` takes unpacked, prompts included.
    out = fi.paged_decode(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        requests.block_tables,
        requests.seq_lens,
        scale=scaling,
        # Eager attention follows the mask, and ignores the `sliding_window` among the options.
        window_left=module.config.sliding_window - 1 if requests.windowed else -1,
        softcap=softcap or 0.0,
        sinks=s_aux,
        kv_starts=requests.kv_starts,
        workspace=module.fi_workspaces.on(query.device),
    )
    return out, None
