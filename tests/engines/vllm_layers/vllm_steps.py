"""Batches as vLLM describes them to a backend, on one rank or two."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import torch
from vllm import distributed
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.kv_cache_interface import MLAAttentionSpec

PAGE, PAGES, SCALE = 64, 32, 0.1
# Each request's cached tokens and queries. Graphs pad with empty requests, and with their rows.
STEPS = {
    "decodes": ([70, 1, 130, 0], [1, 1, 1, 0], 4),
    "equal drafts": ([70, 4, 130, 0], [4, 4, 4, 0], 16),
    "unequal drafts": ([70, 4, 130], [4, 1, 3], 8),
    "with prefills": ([70, 9, 90, 20], [1, 3, 30, 20], 54),
}
LONG_PREFILLS = ([70, 330, 290], [1, 300, 290], 591)


class Step:
    """A batch on shuffled pages. Its tensors can be refilled, as vLLM does before a replay."""

    def __init__(self, seq_lens, q_lens, rows):
        self.seq_lens, self.rows = seq_lens, rows
        self.starts = [0, *accumulate(q_lens)]
        table = torch.randperm(PAGES - 1)[: len(seq_lens) * 6].view(-1, 6).int() + 1
        starts, lens = torch.tensor(self.starts).int(), torch.tensor(seq_lens).int()
        self.common = CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts.clone(), seq_lens=lens,
            seq_lens_cpu_upper_bound=lens.clone(), num_reqs=len(lens), num_actual_tokens=rows,
            max_query_len=max(q_lens), max_seq_len=max(seq_lens), block_table_tensor=table,
            slot_mapping=torch.zeros(rows, dtype=torch.int64),
        )  # fmt: skip

    def requests(self):
        """Each live request's rows, and its tokens' slots."""
        for index, (start, stop) in enumerate(pairwise(self.starts)):
            at = torch.arange(self.seq_lens[index])
            if stop > start:
                pages = self.common.block_table_tensor[index, at // PAGE].long()
                yield slice(start, stop), pages * PAGE + at % PAGE


def builder_for(config, layer):
    spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    builder = layer.get_attn_backend().get_builder_cls()
    return builder(spec, [layer.layer_name], config, torch.device("cpu"))


def build(config, layer, step):
    return builder_for(config, layer).build(0, step.common)


def mla_layer(config, heads=4, latent=512, **options):
    projection = ColumnParallelLinear(latent, heads * 256, bias=False)
    return MLAAttention(
        heads, SCALE, 128, 64, 128, None, latent, projection, cache_config=config.cache_config,
        prefix="layers.0.attn", **options,
    )  # fmt: skip


class TwoRanks:
    """A group whose ranks are threads."""

    world_size, device_group = 2, None

    def __init__(self):
        self.own, self.given = threading.local(), {}
        self.barrier = threading.Barrier(2, timeout=300)

    rank_in_group = property(lambda self: self.own.rank)

    def run(self, work):
        def as_rank(rank):
            self.own.rank = rank
            return work(rank)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(as_rank, range(2)))

    def _exchange(self, tensor):
        self.given[self.own.rank] = tensor.clone()
        self.barrier.wait()
        both = [self.given[0], self.given[1]]
        self.barrier.wait()
        return both

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def reduce_scatter(self, tensor, dim):
        return sum(self._exchange(tensor)).chunk(2, dim)[self.own.rank]


def spread(config, step, rank, monkeypatch, group=None):
    """Makes this rank one of two, which take a request's tokens in turns."""
    group = group or TwoRanks()
    group.own.rank = rank
    monkeypatch.setattr(distributed.parallel_state, "_DCP", group)
    config.parallel_config.decode_context_parallel_size = 2
    config.speculative_config = None
    step.common.dcp_local_seq_lens = get_dcp_local_seq_lens(step.common.seq_lens, 2, rank)
