"""The classes of transformers that we know, and what each becomes.

Classes are matched exactly, never by name or ancestry: a subclass, or another family's class of the same
shape, may compute something else from the same weights.
"""

import importlib

from torch import nn

from . import _modules as ours

Class = type[nn.Module]

# By transformers' package: the prefix of its classes, and the ends of the names of those we switch.
_DENSE: dict[str, Class] = {"RMSNorm": ours.Norm, "DecoderLayer": ours.Layer}
_GEMMA: dict[str, Class] = {"RMSNorm": ours.GemmaNorm, "DecoderLayer": ours.GemmaLayer}
_FAMILIES: dict[str, tuple[str, dict[str, Class]]] = {
    "llama": ("Llama", _DENSE),
    "qwen2": ("Qwen2", _DENSE),
    "qwen3": ("Qwen3", _DENSE),
    "qwen3_moe": ("Qwen3Moe", _DENSE | {"TopKRouter": ours.Qwen3MoeRouter}),
    "mixtral": ("Mixtral", _DENSE | {"TopKRouter": ours.Router}),
    "gemma2": ("Gemma2", _GEMMA),
    "gemma3": ("Gemma3", _GEMMA),
    "gpt_oss": ("GptOss", _DENSE | {"DecoderLayer": ours.GptOssLayer, "TopKRouter": ours.GptOssRouter}),
    "deepseek_v3": ("DeepseekV3", _DENSE | {"TopkRouter": ours.DeepseekV3Router}),
}

MODEL_TYPES = (*_FAMILIES, "gemma3_text")
ATTENTION_OF_DECODER: dict[Class, Class] = {}
REPLACEMENTS: dict[Class, Class] = {}


def _add_family(package: str, prefix: str, mixins: dict[str, Class]) -> None:
    theirs = vars(importlib.import_module(f"transformers.models.{package}.modeling_{package}"))
    decoder = "Gemma3TextModel" if package == "gemma3" else f"{prefix}Model"
    ATTENTION_OF_DECODER[theirs[decoder]] = theirs[f"{prefix}Attention"]
    for suffix, mixin in mixins.items():
        # A subclass of the same name, since transformers finds modules by both. Pickle finds it here.
        name = prefix + suffix
        subclass = type(name, (mixin, theirs[name]), {"__module__": __name__})
        REPLACEMENTS[theirs[name]] = globals()[name] = subclass


for _package, _family in _FAMILIES.items():
    _add_family(_package, *_family)
