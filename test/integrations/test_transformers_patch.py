"""What `patch` switches, keeps and refuses, and what a patched model refuses."""

import copy
import importlib
import io
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from checkout import ROOT
from hf_models import CACHE, FAMILIES, patched, prompts, tiny
from torch.testing import assert_close
from transformers import masking_utils
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm

import torch_fi_ops as fi
from torch_fi_ops.transformers import _version, patch

IDS = prompts(12, 12)["input_ids"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_names_what_runs_on_our_ops(family):
    model = tiny(family)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    report = patch(model)
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before
    assert patch(model) == report

    def named(ending):
        return [name for name, module in model.named_modules() if type(module).__name__.endswith(ending)]

    assert (report.attention, report.norms) == (named("Attention"), named("RMSNorm"))
    assert (report.routers, report.layers, report.kept) == (named("Router"), named("DecoderLayer"), {})

    ops = "paged_decode", "rmsnorm", "add_rmsnorm", "topk_softmax", "topk_sigmoid"
    spies = {name: mock.Mock(wraps=getattr(fi, name)) for name in ops}
    with mock.patch.multiple(fi, **spies):
        model(IDS)
    attention, norms, fused, softmax, sigmoid = (spy.call_count for spy in spies.values())
    assert (attention, fused) == (2, 2)
    assert (norms + fused, softmax + sigmoid) == (len(report.norms), len(report.routers))


class DoubledRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class GroupedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * F.rms_norm(x.unflatten(-1, (2, -1)), [32], eps=self.variance_epsilon).flatten(-2)


class EpsOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("norm", "recognised"),
    [
        (GemmaRMSNorm, True),
        (torch.nn.RMSNorm, True),
        (partial(torch.nn.RMSNorm, elementwise_affine=False), True),
        (partial(torch.nn.LayerNorm, bias=False), False),
        (DoubledRMSNorm, False),
        (GroupedRMSNorm, False),
        (EpsOutsideRMSNorm, False),
    ],
)
def test_a_norm_is_recognised_by_what_it_computes(norm, recognised):
    model = tiny("llama")
    model.model.layers[0].post_attention_layernorm = norm(64, eps=1e-6).eval()
    expected = model(IDS).logits
    report = patch(model)
    assert list(report.kept) == (
        [] if recognised else ["model.layers.0", "model.layers.0.post_attention_layernorm"]
    )
    assert ("not a plain RMSNorm" in str(report)) != recognised
    assert_close(model(IDS).logits, expected)


def test_a_router_or_a_layer_that_computes_something_else_is_kept():
    model = tiny("mixtral")
    router, layer = type(model.model.layers[0].mlp.gate), type(model.model.layers[1])

    class SharpRouter(router):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            return logits, weights**1.01, ids

    class ClampedLayer(layer):
        def forward(self, hidden_states, **options):
            return super().forward(hidden_states, **options).clamp(-100, 100)

    model.model.layers[0].mlp.gate.__class__, model.model.layers[1].__class__ = SharpRouter, ClampedLayer
    expected = model(IDS).logits
    assert list(patch(model).kept) == ["model.layers.0.mlp.gate", "model.layers.1"]
    assert_close(model(IDS).logits, expected)


def test_patch_runs_no_hook_draws_no_random_number_and_needs_no_weights():
    model, state = tiny("deepseek_v3"), torch.get_rng_state()
    empty = copy.deepcopy(model).to("meta")
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("a hook ran"))
    assert patch(model) == patch(empty)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_forward_that_another_library_installed_is_kept():
    model = tiny("gpt_oss")
    first, second = model.model.layers
    first.post_attention_layernorm.forward = torch.tanh
    first.mlp.forward = lambda x: (x, None)
    second.forward = second.forward
    expected = model(IDS).logits
    kept = [
        "model.layers.0",
        "model.layers.0.mlp.router",
        "model.layers.0.post_attention_layernorm",
        "model.layers.1",
    ]
    assert list(patch(model).kept) == kept
    assert_close(model(IDS).logits, expected)


def test_deepseek_v4_s_router_is_switched():
    model = tiny("deepseek_v4", n_routed_experts=8, moe_intermediate_size=16, mlp_layer_types=["moe"] * 2)
    gate = model.model.layers[1].mlp.gate
    x = torch.randn(5, gate.weight.shape[1], generator=torch.Generator().manual_seed(0))

    def weights_by_expert():
        logits, weights, ids = gate(x)
        return torch.zeros_like(logits).scatter(1, ids, weights)

    expected = weights_by_expert()
    gate.score_fn.register_forward_pre_hook(lambda *_: pytest.fail("its own score function ran"))
    assert patch(model).routers == [f"model.layers.{i}.mlp.gate" for i in range(2)]
    assert_close(weights_by_expert(), expected)


def test_a_router_past_the_limits_is_kept():
    model = tiny("mixtral", num_local_experts=40, num_experts_per_tok=33, num_hidden_layers=1)
    expected = model(IDS).logits
    assert patch(model).kept == {"model.layers.0.mlp.gate": "top_k is 33, but the limit is 32"}
    assert_close(model(IDS).logits, expected)


def test_a_hook_on_a_fused_norm_still_runs():
    model = tiny("llama")
    ours = patched(model)
    for each in model, ours:
        each.model.layers[0].post_attention_layernorm.register_forward_hook(
            lambda _, args, out: out + args[0]
        )
    assert_close(ours(IDS).logits, model(IDS).logits)


def test_router_logits_are_still_recorded():
    model = tiny("mixtral")
    actual, expected = (m(IDS, output_router_logits=True).router_logits for m in (patched(model), model))
    assert len(actual) == 2
    assert_close(actual, expected)


def test_a_patched_model_can_be_copied_pickled_and_saved(tmp_path):
    model = patched(tiny("gemma2"))
    expected = model(IDS).logits
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in copy.deepcopy(model), torch.load(file, weights_only=False):
        assert torch.equal(twin(IDS).logits, expected)

    model.save_pretrained(tmp_path)
    assert "torch_fi_ops" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_close(loaded(IDS).logits, expected)


def test_attention_can_be_switched_back():
    model = tiny("llama")
    ours = patched(model)
    ours.set_attn_implementation("eager")
    assert_close(*(m(IDS, output_attentions=True).attentions[1] for m in (ours, model)))


class OwnAttention(LlamaAttention):
    def forward(self, hidden_states, attention_mask, **options):
        return (attention_mask[:, 0] == 0).float() @ hidden_states, None


def with_own_attention():
    model = tiny("llama")
    model.model.layers[1].self_attn.__class__ = OwnAttention
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny("llama", head_dim=12), "head size is 12"),
        (lambda: tiny("deepseek_v3", v_head_dim=1024), "head size is 1024"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (with_own_attention, "shares its mask with model.layers.1.self_attn"),
    ],
)
def test_attention_that_is_not_ours_is_kept_and_the_rest_is_switched(build, reason):
    model = build()
    expected = model(IDS).logits
    report = patch(model)
    assert reason in report.kept["model.layers.0.self_attn"]
    assert report.norms and not report.attention
    assert model.config._attn_implementation == "eager"
    assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4 * expected.std())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.nn.Sequential(LlamaRMSNorm(8)).eval(), "Sequential is not a transformers model"),
        (lambda: tiny("llama").train(), "training mode"),
        (lambda: tiny("llama").double(), "torch.float64 on cpu"),
    ],
)
def test_a_model_that_cannot_be_switched_is_left_unchanged(build, message):
    model = build()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert [type(module) for module in model.modules()] == classes


def mask_without(*columns):
    mask = torch.ones_like(IDS)
    mask[1, list(columns)] = 0
    return mask


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": mask_without()[:1]}, r"must be \[2, tokens\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 12, 24])}, "packed sequences"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused_before_the_cache_is_written(family, options, message):
    model = patched(tiny(family))
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(ValueError, match=message):
        model(IDS, **options, **{CACHE: cache})
    assert cache.get_seq_length() == 0


@pytest.mark.compile
def test_a_compiled_mask_is_checked_when_it_runs():
    config = patched(tiny("llama")).config
    torch.compiler.reset()

    @torch.compile(fullgraph=True)
    def masks(padding, positions):
        embeddings = torch.empty(2, 12, 0)
        return [
            masking_utils.create_causal_mask(config, embeddings, padding, None),
            masking_utils.create_causal_mask(config, embeddings, None, None, positions),
        ]

    positions = torch.arange(12)[None]
    padded, plain = masks(mask_without(0, 1), positions)
    assert (padded.flatten()[:6].tolist(), plain.flatten()[:6].tolist()) == (
        [0, 1, 12, 12, 0, 2],
        [0, 1, 12, 12, 0, 0],
    )
    with pytest.raises(RuntimeError, match="a 0 between two 1s"):
        masks(mask_without(5), positions)
    with pytest.raises(RuntimeError, match="packed by position_ids"):
        masks(mask_without(), positions % 7)


def test_a_cache_pruned_in_one_layer_is_refused():
    model = patched(tiny("llama"))
    cache = transformers.DynamicCache(config=model.config)
    model(IDS, **{CACHE: cache})
    cache.layers[1].crop(-3)
    with pytest.raises(ValueError, match="a layer has 10 keys"):
        model(IDS[:, :1], **{CACHE: cache})


def test_training_is_refused():
    model = patched(tiny("mixtral"))
    with pytest.raises(ValueError, match=r"call eval\(\)"):
        model.train()(IDS)

    # As with an adapter, one weight wants a gradient.
    model.eval().requires_grad_(False)
    with torch.enable_grad():
        assert not model(IDS).logits.requires_grad
        for weight in model.model.parameters():
            weight.requires_grad_(True)
            with pytest.raises(ValueError, match="no gradients"):
                model(IDS)
            weight.requires_grad_(False)


def test_a_model_that_only_shares_a_patched_config_is_refused():
    model = tiny("llama")
    sibling = type(model)(model.config).eval()
    patch(model)
    with pytest.raises(ValueError, match="was not patched"):
        sibling(IDS)


def test_versions_outside_the_tested_range_are_named():
    pyproject = (ROOT / "pyproject.toml").read_text()
    (major, oldest), (_, newest) = _version.OLDEST, _version.NEWEST
    assert f'"transformers>={major}.{oldest},<{major}.{newest + 1}"' in pyproject

    def load(version):
        with mock.patch("transformers.__version__", version):
            importlib.reload(_version)

    for version in "5.16.1", "6.0.0":
        with pytest.raises(ImportError, match=f"but found {re.escape(version)}"):
            load(version)
    with pytest.warns(UserWarning, match="is tested with transformers 5.17 to"):
        load("5.99.0.dev0")
