"""Real gloo processes on loopback. This file is also the program that each rank runs."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import xsplit
from xsplit._gate import Dense, Mla, assert_close, assert_same_bits

LENS = (400, 0, 70, 6)
CPU = torch.device("cpu")
# The spec, and where the new tokens lie: nowhere in particular, on one rank, or by request.
CASES = {
    "one query": (Dense(LENS, sinks=True, softcap=4.0), None),
    "fp8": (Dense(LENS, kv_dtype=torch.float8_e4m3fn, scales="heads"), None),
    "not causal": (Dense(LENS, q_len=3, causal=False, dtype=torch.float32), None),
    "drafts": (Dense(LENS, q_len=4, sinks=True, dtype=torch.float16), "one"),
    "tree": (Dense(LENS, q_len=4, tree=True), "one"),
    "ragged drafts": (Dense(LENS, q_len=(3, 0, 1, 2), sinks=True), "each"),
    "trees": (Dense(LENS, q_len=4, tree=True, dtype=torch.float32), "each"),
    "latent": (Mla(LENS), None),
    "latent drafts": (Mla(LENS, q_len=2), "one"),
    "latent ragged drafts": (Mla(LENS, q_len=(2, 0, 3, 1)), "each"),
}


def shard(call, spec, owners, rank, size):
    """This rank's tokens, dealt at random. Rank 0 usually gets no old ones."""
    dice, page = torch.Generator().manual_seed(0), spec.page
    slots = []
    for b, (length, q_len) in enumerate(zip(spec.lens, spec.q_lens, strict=True)):
        holders = torch.randint(int(size > 2 or owners is None), size, (length,), generator=dice)
        if owners is not None and q_len:
            holders[-q_len:] = owners[b]
        at = (holders == rank).nonzero()[:, 0]
        slots.append(call["block_table"][b, at // page] * page + at % page)
    counts, slots = torch.tensor(list(map(len, slots))), torch.cat(slots)
    caches = {
        name: cache.flatten(0, 1).view(torch.uint8)[slots, None].view(cache.dtype)
        for name, cache in call.arguments.items()
        if name.endswith("_cache")
    }
    table = {"block_table": torch.arange(len(slots)), "page_indptr": counts.cumsum(0) - counts}
    return call.changed(**caches, **table, seq_lens=counts).arguments


def check_case(spec, placement, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    owners = {None: None, "one": [size - 1] * 4, "each": [b % size for b in range(4)]}[placement]
    named = torch.tensor(owners) if placement == "each" else owners and owners[0]
    call = spec.build(CPU)
    want = call.reference()
    out = torch.full_like(want[0], torch.nan, dtype=spec.dtype)
    collectives = (group or dist.group.WORLD)._get_sequence_number_for_group
    before = collectives()
    with xsplit.trace() as calls:
        got = getattr(xsplit.distributed, spec.operator)(
            **shard(call, spec, owners, rank, size),
            group=group, new_tokens_rank=named, out=out, return_lse=True, num_splits=2,
        )  # fmt: skip
    assert collectives() == before + 1
    assert got[0] is out
    assert {(entry.backend, entry.schedule) for entry in calls} == {("torch", "split_kv_1x2")}
    assert_close(got, want)
    first = [part.clone() for part in got]
    for part in first:
        dist.broadcast(part, group=group, group_src=0)
    assert_same_bits(got, first, "on another rank")


def check_refusals():
    call = Dense((9, 4), q_len=2).build(CPU)
    for named, options in (
        ("window", {"window": 4}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(8)}),
        ("rel_bias", {"rel_bias": torch.ones(2, 2, 8, 3)}),
        ("new_tokens_rank", {"new_tokens_rank": None}),
        ("new_tokens_rank", {"new_tokens_rank": dist.get_world_size()}),
        ("new_tokens_rank", {"new_tokens_rank": torch.tensor([0, -1])}),
        ("sinks", {"sinks": torch.ones(3)}),
        ("out", {"out": torch.ones(2, 2, 8, 128)}),
    ):
        with xsplit.trace() as calls, pytest.raises(xsplit.XsplitError, match=named):
            xsplit.distributed.decode(**call.arguments, **{"new_tokens_rank": 0} | options)
        assert not calls
    call["q"].requires_grad_()
    with pytest.raises(xsplit.BackendError, match="no backward"):
        xsplit.distributed.decode(**call.arguments, new_tokens_rank=0).sum().backward()


def be_a_rank(store, rank, size):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    for name, case in CASES.items():
        check_case(*case, None)
        print(name, flush=True)
    check_refusals()
    pair = dist.new_group([size - 2, size - 1])
    if rank >= size - 2:
        check_case(*CASES["drafts"], pair)
    else:
        with pytest.raises(xsplit.ArgumentError, match="not a member"):
            xsplit.distributed.decode(**Dense((3,)).build(CPU).arguments, group=pair)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_the_reference(size, tmp_path):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, (tmp_path / "store").as_uri(), str(rank), str(size)],
            env=loopback, stdout=subprocess.PIPE, text=True,
        )
        for rank in range(size)
    ]  # fmt: skip
    try:
        passed = [process.communicate(timeout=300)[0].splitlines() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0] * size
    assert all(names[-len(CASES) :] == list(CASES) for names in passed)


def test_needs_a_process_group():
    with pytest.raises(xsplit.ArgumentError, match="init_process_group"):
        xsplit.distributed.decode(**Dense((3,)).build(CPU).arguments)


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path, monkeypatch):
    from real_gpu import NATIVE  # the ranks, which run this file, cannot import it

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    call = Dense(LENS, q_len=2, sinks=True).build(torch.device("cuda"))
    owners = torch.zeros(len(LENS), dtype=torch.int32, device="cuda")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        with xsplit.trace() as calls:
            got = xsplit.distributed.decode(
                **call.arguments, new_tokens_rank=owners, return_lse=True
            )
        assert_close(got, call.reference())
    finally:
        dist.destroy_process_group()
    assert [entry.backend for entry in calls] == [NATIVE]


if __name__ == "__main__":
    be_a_rank(sys.argv[1], *map(int, sys.argv[2:]))
