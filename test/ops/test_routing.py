"""The routers: every size of warp tile, special rows, and the routers of real models."""

import importlib
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from calls import Call
from cases import TOPK_SIGMOID, TOPK_SOFTMAX, TOPK_SQRT_SOFTPLUS
from cases.case import FLOATS
from cases.topk import EXPERT_COUNTS, NEAR_TIE, SCORES

import torch_fi_ops as fi

every_router = pytest.mark.parametrize(
    "case", [TOPK_SOFTMAX, TOPK_SIGMOID, TOPK_SQRT_SOFTPLUS], ids=lambda case: case.name
)

# (experts, groups, top_groups). On a GPU, a group is a power of two of lanes in the first six.
GROUPINGS = [
    *((8, 4, 2), (64, 32, 9), (256, 8, 4), (384, 8, 4), (512, 2, 1), (1024, 32, 5)),
    *((8, 8, 3), (60, 6, 2), (160, 8, 3), (384, 3, 2), (1000, 25, 1), (1000, 2, 1)),
]


@pytest.mark.sanitize
@every_router
@pytest.mark.parametrize("experts", EXPERT_COUNTS)
def test_expert_counts(case, experts, device):
    kinds = [{"dtype": dtype} for dtype in FLOATS]
    kinds += [{"dtype": torch.float32, "ties": True}, {"dtype": torch.bfloat16, "bias": torch.float32}]
    ks = itertools.cycle([1, 8, 32])
    for kind, (layout, renormalize) in itertools.product(kinds, [("dense", True), ("odd", False)]):
        values = case.make(
            batch=5, experts=experts, k=min(next(ks), experts), renormalize=renormalize, **kind
        )
        Call(case, values, device, layout=layout).run().check()


@every_router
def test_every_k(case, device):
    for k in range(1, 33):
        Call(case, case.make(k=k, dtype=FLOATS[k % 3], seed=k), device).run().check()


@pytest.mark.sanitize
@every_router
@pytest.mark.parametrize(("experts", "groups", "top_groups"), GROUPINGS)
def test_groups(case, experts, groups, top_groups, device):
    shared = {"batch": 9, "experts": experts, "groups": groups, "top_groups": top_groups}
    shared["k"] = min(8, experts // groups * top_groups)
    for kind in ({}, {"dtype": torch.float32, "ties": True}, {"dtype": torch.float32, "bias": torch.float32}):
        Call(case, case.make(**shared, **kind), device).run().check()


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(128, 1, 1), (256, 8, 4), (160, 8, 3)])
def test_ties_between_biased_scores_go_to_the_lower_id(experts, groups, top_groups, device):
    """Scores of 0.5 and biases in eighths add up exactly."""
    bias = torch.randint(4, (experts,), generator=torch.Generator().manual_seed(0)) / 8
    values = {"logits": torch.zeros(2, experts), "k": 32, "bias": bias}
    Call(TOPK_SIGMOID, values | {"groups": groups, "top_groups": top_groups}, device).run().check()


@every_router
def test_without_a_bias_logits_decide_where_scores_are_equal(case, device):
    logits = torch.tensor([[-300.0, -200, 40, 50], [500, 1e-30, 2e-30, 0]], device=device)
    assert case.default(logits, 3)[1].tolist() == [[3, 2, 1], [0, 2, 1]]
    assert case.default(logits, 1, groups=2)[1].tolist() == [[3], [0]]


def test_a_group_counts_by_two_experts_only_with_a_bias(device):
    logits, bias = torch.tensor([[3.0, -3, 2, 1]], device=device), torch.zeros(4, device=device)
    assert fi.topk_sigmoid(logits, 2, groups=2)[1].tolist() == [[0, 1]]
    assert fi.topk_sigmoid(logits, 2, groups=2, bias=bias)[1].tolist() == [[2, 3]]
    assert fi.topk_sigmoid(logits, 2, groups=4, top_groups=2, bias=bias)[1].tolist() == [[0, 2]]


def test_sqrt_softplus_keeps_its_relative_precision_in_both_tails(device):
    """log(1 + exp(x)) would overflow on the right, and round to 0 on the left."""
    logits = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([1e4, 3e38])])[:, None]
    weights, _ = fi.topk_sqrt_softplus(logits.to(device), 1, renormalize=False)
    expected = torch.logaddexp(logits.double(), torch.zeros(1).double()).sqrt()
    torch.testing.assert_close(weights.cpu().double(), expected, rtol=5e-6, atol=0)


@every_router
def test_one_expert_gets_exactly_the_scale(case, device):
    logits = torch.linspace(-30, 30, 2000, device=device).view(-1, 2)
    assert case.default(logits, 1, scale=2.5)[0].unique().tolist() == [2.5]


def test_negative_logits(device):
    weights, ids = fi.topk_softmax(torch.tensor([[-4.0, -1, -3, -2, -5]], device=device), 2)
    assert ids.tolist() == [[1, 3]]
    assert weights[0].tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)


@every_router
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dead_rows_get_distinct_experts_and_finite_weights(case, dtype, device):
    logits = torch.full((6, 128), -math.inf, dtype=dtype)
    logits[0], logits[2, 77], logits[3, 77], logits[4, ::2], logits[5] = (
        math.nan,
        1,
        math.inf,
        math.nan,
        math.inf,
    )
    options = [{}, {"bias": torch.zeros(128)}, {"groups": 8, "top_groups": 2}, {"renormalize": False}]
    for option in [*options, options[1] | options[2]]:
        results = Call(case, {"logits": logits, "k": 8, **option}, device).run().check()
        assert results["weights"].isfinite().all()
        assert all(len(set(row)) == 8 for row in results["ids"].tolist())


@every_router
def test_special_biases(case, device):
    bias = torch.tensor([math.nan, 0, math.inf, -math.inf, 0.25, 0.5, math.nan, math.nan])
    values = {"logits": torch.zeros(1, 8), "bias": bias, "k": 4}
    assert Call(case, values, device).run().check()["ids"].tolist() == [[2, 5, 4, 1]]
    grouped = values | {"groups": 4, "top_groups": 2}
    assert Call(case, grouped, device).run().check()["ids"].tolist() == [[5, 4, 1, 0]]


@every_router
def test_leading_dimensions(case, device):
    flat = Call(case, case.values("full", batch=6), device, layout="padded")
    expected = flat.run().check()
    logits, padding = flat.arguments["logits"], flat.arguments["padding"]
    for view in (lambda x: x.unflatten(0, (2, 1, 3)), lambda x: x[0]):
        results = case.default(**flat.arguments | {"logits": view(logits), "padding": view(padding)})
        assert all(
            torch.equal(x.cpu(), view(expected[name])) for name, x in zip(expected, results, strict=True)
        )


def test_70000_tokens(device):
    Call(TOPK_SOFTMAX, TOPK_SOFTMAX.make(batch=70_000, experts=8, k=2), device).run().check()


def test_wrapper_needs_both_outputs_or_neither():
    with pytest.raises(ValueError, match="topk_sigmoid: one of weights and ids"):
        fi.topk_sigmoid(torch.zeros(1, 8), 2, weights=torch.empty(1, 2))


SOFTMAX, SIGMOID = fi.topk_softmax, fi.topk_sigmoid

# The module, its router, the experts, k, the op and its keywords. A "bias" is drawn at random.
MODELS = {
    "Mixtral": ("mixtral", "MixtralTopKRouter", 8, 2, SOFTMAX, {}),
    "Qwen3-MoE": ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, SOFTMAX, {}),
    "Qwen3-MoE unnormalised": ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, SOFTMAX, {"renormalize": False}),
    "Qwen3-Next": ("qwen3_next", "Qwen3NextTopKRouter", 512, 10, SOFTMAX, {}),
    "GPT-OSS": ("gpt_oss", "GptOssTopKRouter", 128, 4, SOFTMAX, {}),
    "Llama 4": ("llama4", "Llama4Router", 128, 1, SIGMOID, {"renormalize": False}),
    "DeepSeek V2": (
        *("deepseek_v2", "DeepseekV2TopkRouter", 160, 6, SOFTMAX),
        {"renormalize": False, "scale": 16.0, "groups": 8, "top_groups": 3},
    ),
    "DeepSeek V3": (
        *("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, SIGMOID),
        {"bias": True, "scale": 2.5, "groups": 8, "top_groups": 4},
    ),
    "DeepSeek V4": (
        *("deepseek_v4", "DeepseekV4TopKRouter", 384, 6, fi.topk_sqrt_softplus),
        {"bias": True, "scale": 2.5},
    ),
    "Kimi K2": ("deepseek_v3", "DeepseekV3TopkRouter", 384, 8, SIGMOID, {"bias": True, "scale": 2.827}),
    "MiniMax-Text-01": ("minimax", "MiniMaxTopKRouter", 32, 2, SOFTMAX, {}),
    "MiniMax-M2": ("minimax_m2", "MiniMaxM2TopKRouter", 256, 8, SIGMOID, {"bias": True}),
}


def dense(weights, ids, experts):
    return weights.new_zeros(len(weights), experts).scatter_(1, ids.long(), weights)


@torch.no_grad()
def weights_in_transformers(module, name, logits, k, options):
    """Every expert's weight, from a router whose projection is the identity."""
    experts = logits.shape[1]
    config = SimpleNamespace(
        **dict.fromkeys(["hidden_size", "num_experts", "num_local_experts"], experts),
        num_experts_per_tok=k,
        norm_topk_prob=options.get("renormalize", True),
        routed_scaling_factor=options.get("scale", 1.0),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        scoring_func="sqrtsoftplus",
        topk_method="group_limited_greedy",
    )
    router = getattr(importlib.import_module(f"transformers.models.{module}.modeling_{module}"), name)(config)
    router.weight.copy_(torch.eye(experts))
    if module == "llama4":
        return router(logits)[0]
    if module in ("deepseek_v3", "deepseek_v4"):
        router.e_score_correction_bias.copy_(options["bias"])
    _, weights, ids = router(logits, options["bias"]) if module == "minimax_m2" else router(logits)
    return dense(weights, ids, experts)


@pytest.mark.parametrize("model", MODELS)
def test_routers_of_transformers(model):
    """On the CPU only: the tests above tie both devices to one reference, and these imports take seconds."""
    module, name, experts, k, op, options = MODELS[model]
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(256, experts, generator=generator)
    if "bias" in options:
        options = options | {"bias": 0.1 * torch.randn(experts, generator=generator)}
    ours = dense(*op(logits, k, **options), experts)
    theirs = weights_in_transformers(module, name, logits, k, options)

    # torch.topk may settle a tie either way, so the experts on which the two differ must score alike.
    scores = SCORES[op.__name__](logits) + options.get("bias", 0)
    disputed = (ours > 0) != (theirs > 0)
    tied = disputed.any(-1)
    for row, mask in zip(scores[tied], disputed[tied], strict=True):
        assert row[mask].max() - row[mask].min() < NEAR_TIE
    torch.testing.assert_close(ours[~tied], theirs[~tied], rtol=1e-5, atol=0)
