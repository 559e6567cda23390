"""Tiny DeepSeek V3.2 and GLM-5 models, and transformers' indexer with the rounding that the real one has."""

import copy

import torch
from torch.overrides import TorchFunctionMode

SPARSE_SIZES = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 16,
    "index_topk": 24,
}


def quantise(x):
    """e4m3 values, and for each row a scale that is a power of two."""
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn), scale


def in_fp8(x):
    """Rounds each 128 values together."""
    values, scale = quantise(x.float().unflatten(-1, (-1, 128)))
    return (values.float() * scale).flatten(-2).to(x.dtype)


class _RoundsQueriesAndKeys(TorchFunctionMode):
    """They are the operands of an indexer's first product."""

    done = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and not self.done:
            self.done, args = True, (in_fp8(args[0]), in_fp8(args[1].mT).mT)
        return function(*args, **kwargs or {})


def round_like_an_engine(model, packed=False):
    """A copy whose indexer rounds to FP8, which decides near ties. transformers leaves that out.

    With `packed`, the latents are rounded too, as the packed cache holds them.
    """

    def rounding(forward):
        def run(*args, **kwargs):
            with _RoundsQueriesAndKeys() as mode:
                result = forward(*args, **kwargs)
            assert mode.done
            return result

        return run

    model = copy.deepcopy(model)
    for layer in model.model.layers:
        attention = layer.self_attn
        if attention.indexer is not None:
            attention.indexer.forward = rounding(attention.indexer.forward)
        if packed:
            attention.expand_kv = lambda latent, k_pe, expand=attention.expand_kv: expand(
                in_fp8(latent), k_pe.bfloat16().to(k_pe.dtype)
            )
    return model


def attend_to_everything(model):
    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.index_topk = model.config.max_position_embeddings
    return model


def in_bfloat16(model):
    """A copy whose RoPE frequencies keep their precision, as when a checkpoint is loaded in bf16."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model
