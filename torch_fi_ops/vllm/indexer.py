"""The indexer of sparse MLA: `indexer_scores` and `topk` give each token the slots to attend to."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

import torch_fi_ops as fi

from .attention import DenseBuilder


class IndexerBackend(DeepseekV32IndexerBackend):
    """vLLM's cache of keys, without the schedule and the chunks that it builds for DeepGEMM."""

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


class IndexerCache:
    """Comes before vLLM's layer that holds the keys."""

    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


@dataclass
class Queries:
    """Tokens to score. `tables`, `seq_lens` and `starts` describe requests, or runs of a request's tokens."""

    q: Tensor
    weights: Tensor
    requests: Tensor  # Each token's row in the latent cache's block table.
    tables: Tensor
    seq_lens: Tensor
    starts: Tensor

    def first(self, requests: int, tokens: int) -> "Queries":
        per_token = self.q[:tokens], self.weights[:tokens], self.requests[:tokens]
        return Queries(
            *per_token, self.tables[:requests], self.seq_lens[:requests], self.starts[: requests + 1]
        )

    def between(self, begin: int, end: int) -> "Queries":
        """These tokens, whose requests end with them. It is done on the device, which has the lengths."""
        if begin == 0 and end >= len(self.q):
            return self
        later = (self.starts[1:] - end).clamp_(min=0)
        return Queries(
            self.q[begin:end],
            self.weights[begin:end],
            self.requests[begin:end],
            self.tables,
            (self.seq_lens - later).clamp_(min=0),
            self.starts.clamp(begin, end).sub_(begin),
        )

    def runs(self, tokens: Tensor, runs: Tensor) -> "Queries":
        """These tokens, with each run that `find_runs` found among them as a request."""
        request, later, starts = runs[0, 1:], runs[1, 1:], runs[2]
        return replace(
            self,
            q=self.q.view(torch.uint8)[tokens].view(self.q.dtype),
            weights=self.weights[tokens],
            requests=self.requests[tokens],
            tables=self.tables[request],
            seq_lens=self.seq_lens[request] - later,
            starts=starts,
        )


def find_runs(tokens: np.ndarray, starts: np.ndarray, device: torch.device) -> Tensor:
    """Groups ascending tokens into runs of one request's consecutive tokens.

    Returns:
        `[3, 1 + runs]`. After a column of zeros: each run's request, that request's later tokens, and the
        run's end among `tokens`.
    """
    requests = np.searchsorted(starts, tokens, side="right") - 1
    last = np.flatnonzero(np.append((np.diff(tokens) != 1) | (np.diff(requests) != 0), True))
    runs = np.stack([requests[last], starts[requests[last] + 1] - tokens[last] - 1, last + 1])
    return async_tensor_h2d(np.pad(runs, ((0, 0), (1, 0))).astype(np.int32), device=device)


def _rows_at_once(max_len: int) -> int:
    return max(1, envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * 2**20 // (4 * max_len))


def reserve_scores(tokens: int, max_model_len: int, device: torch.device) -> None:
    """Shows vLLM's profiling run the most that `select` allocates for scores."""
    row = 4 * round_up(max_model_len, 64)
    budget = max(row, envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * 2**20)
    torch.empty(min(tokens * row, budget), dtype=torch.uint8, device=device)


def select(queries: Queries, k_cache: Tensor, batch: Any, slots: Tensor) -> None:
    """Writes each token's best keys to its row of `slots`, which vLLM has filled with -1."""
    # A step without prefills may be a captured one, whose replays have any lengths.
    longest = batch.max_seq_len if batch.num_prefills else batch.max_model_len
    max_len = round_up(longest, 64)
    k, step = min(slots.shape[1], max_len), _rows_at_once(max_len)
    for begin in range(0, len(queries.q), step):
        part = queries.between(begin, begin + step)
        scores, lengths = fi.indexer_scores(
            part.q, part.weights, k_cache, part.tables, part.seq_lens, part.starts, max_len
        )
        fi.topk(
            scores,
            k,
            sorted=False,
            lengths=lengths,
            block_tables=batch.block_table,
            page_size=batch.block_size,
            requests=part.requests,
            with_values=False,
            ids=slots[begin : begin + len(scores), :k],
        )
        del scores  # The next part reuses its memory.
