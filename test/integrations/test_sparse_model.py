"""transformers' DeepSeek V3.2 and GLM-5, with their attention replaced by our four ops on paged caches."""

import itertools

import pytest
import torch
import transformers
from sparse_models import SPARSE_SIZES, attend_to_everything, in_bfloat16, in_fp8, round_like_an_engine

import torch_fi_ops as fi

PAGE_SIZE, PAGES = 16, 8  # For each request.
SIZES = SPARSE_SIZES | {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
SIZES |= {"num_attention_heads": 4, "num_hidden_layers": 3}
MODELS = {"deepseek_v32": {}, "glm_moe_dsa": {"indexer_types": ["full", "shared", "full"]}}
# Each step's tokens of three requests: whole and chunked prefills, decodes, drafts, and all of them mixed.
STEPS = [(70, 30, 0), (1, 45, 5), (1, 1, 1), (4, 4, 4), (1, 3, 60), (1, 1, 1)]


def rotate(x, positions, inverse_frequencies, interleaved):
    """The first 64 columns of `[T, H, D]`."""
    angles = (positions[:, None] * inverse_frequencies)[:, None]
    a, b = (x[..., 0:64:2], x[..., 1:64:2]) if interleaved else (x[..., :32], x[..., 32:64])
    rotated = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), x[..., 64:]]
    return torch.cat(rotated, -1).to(x.dtype)


class Server:
    """Runs the model's own layers, but for attention, on the packed tokens of a step."""

    def __init__(self, model, requests, packed):
        self.model, self.packed, self.device = model, packed, model.device
        self.tables = torch.randperm(requests * PAGES, device=self.device).view(requests, PAGES)
        self.seq_lens, self.workspace = self.tables.new_zeros(requests), fi.Workspace(self.device)
        pages = requests * PAGES, PAGE_SIZE
        latent = (656, torch.uint8) if packed else (576, model.dtype)
        self.caches = [
            [
                torch.zeros(*pages, width, dtype=dtype, device=self.device)
                for width, dtype in (latent, (132, torch.uint8))
            ]
            for _ in model.model.layers
        ]

    def step(self, ids, counts):
        self.starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        self.requests = torch.repeat_interleave(counts)
        self.positions = (
            torch.arange(len(ids), device=self.device) + (self.seq_lens - self.starts[:-1])[self.requests]
        )
        self.seq_lens = self.seq_lens + counts
        pages = self.tables[self.requests, self.positions // PAGE_SIZE]
        self.new_slots = pages * PAGE_SIZE + self.positions % PAGE_SIZE
        x = self.model.model.embed_tokens(ids)
        for layer, caches in zip(self.model.model.layers, self.caches, strict=True):
            x = x + self.attend(layer.self_attn, layer.input_layernorm(x), *caches)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(self.model.model.norm(x))

    def rotate(self, x, interleaved=True):
        return rotate(x, self.positions, self.model.model.rotary_emb.inv_freq, interleaved)

    def select(self, indexer, x, q_latent, k_cache):
        interleaved = self.model.config.model_type == "glm_moe_dsa"
        q = self.rotate(indexer.wq_b(q_latent).unflatten(1, (-1, 128)), interleaved)
        k = self.rotate(indexer.k_norm(indexer.wk(x))[:, None], interleaved)[:, 0]
        fi.append_packed(k, k_cache, self.new_slots, pow2_scales=True)
        weights = indexer.weights_proj(x).float()  # A positive factor would not change the choice.
        paged = k_cache, self.tables, self.seq_lens, self.starts, PAGES * PAGE_SIZE
        scores, lengths = fi.indexer_scores(in_fp8(q), weights, *paged)
        table = {"block_tables": self.tables, "page_size": PAGE_SIZE, "requests": self.requests}
        return fi.topk(scores, indexer.index_topk, sorted=False, lengths=lengths, **table)[1]

    def attend(self, layer, x, kv_cache, k_cache):
        q_latent = layer.q_a_layernorm(layer.q_a_proj(x))
        q, q_pe = layer.q_b_proj(q_latent).unflatten(1, (layer.num_heads, -1)).split([32, 64], -1)
        latent, k_pe = layer.kv_a_proj_with_mqa(x).split([512, 64], -1)
        latent, k_pe = layer.kv_a_layernorm(latent), self.rotate(k_pe[:, None])[:, 0]
        if self.packed:
            fi.append_packed(latent, kv_cache, self.new_slots, x_pe=k_pe, pow2_scales=True)
        else:
            fi.append_cache(latent, kv_cache, self.new_slots, x_pe=k_pe)
        if layer.indexer is not None:  # Or else the layer before has chosen.
            self.slots = self.select(layer.indexer, x, q_latent, k_cache)
        k_up, v_up = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, 2, -1)).unbind(1)
        q = torch.einsum("thd,hdr->thr", q, k_up)
        options = {"q_pe": self.rotate(q_pe), "workspace": self.workspace}
        out = fi.sparse_mla(q, kv_cache, self.slots, layer.scaling, **options)
        return layer.o_proj(torch.einsum("thr,hdr->thd", out, v_up).flatten(1))


def random_model(model_type, device):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS[model_type])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.copy_((torch.randn_like(weight) * weight.shape[-1] ** -0.5).bfloat16())
    return model.to(device)


def served_logits(model, texts, packed):
    server, rest, logits = Server(model, len(texts), packed), [iter(text) for text in texts], []
    for counts in STEPS:
        ids = [token for text, n in zip(rest, counts, strict=True) for token in itertools.islice(text, n)]
        logits.append(
            server.step(*(torch.tensor(x, device=model.device) for x in (ids, counts))).split(counts)
        )
    return torch.cat([step[request] for request in range(len(texts)) for step in logits]).float()


def their_logits(model, texts, packed):
    model = round_like_an_engine(model, packed)
    return torch.cat([model(torch.tensor([text], device=model.device)).logits[0] for text in texts]).float()


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_logits_are_transformers(model_type, packed, device):
    model = random_model(model_type, device)
    texts = [torch.randint(256, (sum(counts),)).tolist() for counts in zip(*STEPS, strict=True)]
    exact = their_logits(model, texts, packed)

    def errors(logits):  # Root mean square, for each token.
        return (logits - exact).square().mean(-1).sqrt()

    if device == "cpu":
        ours = errors(served_logits(model, texts, packed))
        if packed:
            # A latent at the edge between two FP8 numbers may round either way, and so change a top-k.
            # That moves up to 14% of transformers' own tokens when its input changes by one fp32 rounding.
            assert ours.median() < 0.05 * errors(their_logits(model, texts, packed=False)).median()
        else:  # The indexer's rounding does so rarely. Another key moves a token's logits by about 0.1.
            assert ours.median() < 1e-4 and (ours > 1e-2).sum() <= 2
    else:
        bound = 1.25 * errors(their_logits(in_bfloat16(model), texts, packed)).mean()
        assert errors(served_logits(in_bfloat16(model), texts, packed)).mean() <= bound
        assert bound < errors(their_logits(attend_to_everything(model), texts, packed)).mean() / 2
