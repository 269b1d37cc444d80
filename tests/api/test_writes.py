"""The public side of the writers. The gate holds their bytes to the reference."""

import math

import pytest
import torch
from fake_gpus import Machine
from torch.profiler import ProfilerActivity, profile

import xsplit
from xsplit._gate import assert_same_bits
from xsplit._runtime import prepared, small

QUARTER_TURN = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])  # at position 1


def arguments(dtype=torch.bfloat16):
    k_cache, v_cache = torch.zeros(2, 3, 2, 1, 6, dtype=dtype)
    q, k, v = torch.arange(1.0, 7).repeat(2, 3, 1).bfloat16().split(1, 1)
    rotation = {"rotary": xsplit.Rotary(QUARTER_TURN), "positions": torch.tensor([1, 0]), "q": q}
    slots = torch.tensor([3, 4])
    return {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots} | rotation


@pytest.mark.parametrize(
    ("interleaved", "turned"), [(False, [-3, -4, 1, 2, 5, 6]), (True, [-2, 1, -4, 3, 5, 6])]
)
def test_a_quarter_turn(interleaved, turned):
    given = arguments() | {"rotary": xsplit.Rotary(QUARTER_TURN, interleaved)}
    xsplit.write_kv(**given, v_scale=0.5)
    unturned = [1, 2, 3, 4, 5, 6]
    assert given["k_cache"].view(6, 6)[3:].tolist() == [turned, unturned, [0] * 6]
    assert given["q"][:, 0].tolist() == [turned, unturned]
    assert given["k"][:, 0].tolist() == given["v"][:, 0].tolist() == [unturned] * 2
    assert given["v_cache"][1, 1, 0].tolist() == [2, 4, 6, 8, 10, 12]


def test_an_fp8_cache_saturates():
    given = arguments(torch.float8_e4m3fn)
    xsplit.write_kv(**given, k_scale=2**-7)
    assert given["k_cache"][1, 1, 0].tolist() == [-384, -448, 128, 256, 448, 448]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda given: {"slots": given["slots"][:1]}, "slots"),
        (lambda given: {"v": given["v"][..., :4]}, "v must"),
        (lambda given: {"k_scale": 0.0}, "k_scale is a divisor"),
        (lambda given: {"positions": None}, "rotary needs positions"),
        (lambda given: {"positions": torch.tensor([0, 2])}, "row 1: positions is 2"),
        (lambda given: {"rotary": None}, "only for rotation"),
        (lambda given: {"rotary": QUARTER_TURN}, "xsplit.Rotary"),
        (lambda given: {"rotary": xsplit.Rotary(torch.ones(2, 8))}, "even width"),
        (lambda given: {"q": given["k"]}, "k overlaps q"),
        (lambda given: {"v_cache": given["k_cache"]}, "k_cache overlaps v_cache"),
        (lambda given: {"k_block_scales": torch.ones(1)}, "k_block_scales"),
    ],
)
def test_bad_input_writes_nothing(change, complaint):
    given = arguments()
    with pytest.raises(xsplit.XsplitError, match=complaint):
        xsplit.write_kv(**given | change(given))
    assert not given["k_cache"].any() and not given["v_cache"].any()
    assert torch.equal(given["q"], arguments()["q"])


def test_power_of_two_multipliers():
    cache = torch.zeros(1, 1, 656, dtype=torch.uint8)
    values = torch.tensor([448.0, 449, 7, 6, 0]).repeat_interleave(128)[None, :576]
    xsplit.write_latents(cache, values, torch.tensor([0]), format="v32", power_of_two=True)
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [1, 2, 2**-6, 2**-6]


@pytest.mark.parametrize("option", [{"power_of_two": True}, {"scale": 2.0}])
def test_a_bfloat16_latent_cache_refuses_what_it_cannot_honour(option):
    cache, values = torch.zeros(1, 1, 576, dtype=torch.bfloat16), torch.ones(1, 576)
    with pytest.raises(xsplit.ArgumentError, match=next(iter(option))):
        xsplit.write_latents(cache, values, torch.tensor([0]), format="plain", **option)


def test_merging_sequences():
    outs, lses = [torch.ones(2), torch.full([2], 5.0)], torch.tensor([3.0, 1]).log().unbind()
    out, lse = xsplit.merge_states(outs, lses)
    assert [*out.tolist(), lse.item()] == pytest.approx([2, 2, math.log(4)])
    with pytest.raises(xsplit.ArgumentError, match="same count"):
        xsplit.merge_states(outs, lses[:1])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_step_on_views_of_one_projection(device):
    def step(qkv, k_cache, v_cache, slots, cos_sin):
        q, k, v = (-qkv).split([4, 2, 2], 1)
        rotation = {"rotary": xsplit.Rotary(cos_sin), "positions": slots, "q": q}
        xsplit.write_kv(k_cache, v_cache, k, v, slots, v_scale=0.5, **rotation)
        return xsplit.merge_states(q.unbind(1), q[..., 0].float().unbind(1))

    with torch.device(device):
        qkv, slots, cos_sin = torch.randn(2, 8, 64).half(), torch.tensor([5, 2]), torch.randn(8, 32)
        got, want = ([torch.zeros(2, 4, 2, 64).half() for _ in "kv"] for _ in range(2))
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    results = compiled(qkv, *got, slots, cos_sin), step(qkv, *want, slots, cos_sin)
    assert_same_bits(*results, "compiled")
    assert all(a.any() and torch.equal(a, b) for a, b in zip(got, want, strict=True))


def drop_in_step(device):
    with torch.device(device):
        q, k, v = torch.randn(1, 1, 40, 128).bfloat16().split([32, 4, 4], 2)
        caches, rotation = torch.randn(2, 32, 16, 4, 128).bfloat16(), torch.randn(2, 512, 64)
        lengths, table = torch.tensor([511]).int(), torch.arange(32)[None].int()
    inputs = (q, *caches, k, v, *rotation, lengths)
    return lambda: xsplit.compat.flash_attn_with_kvcache(*inputs, block_table=table, causal=True)


def test_the_drop_in_appends_in_one_launch(monkeypatch, tmp_path, fresh_dispatch):
    step, machine = drop_in_step("cpu"), Machine(monkeypatch, tmp_path)
    driver = machine.plug("sm_90")
    machine.install("sm90")
    monkeypatch.setattr(small, "wants_kernel", lambda device, backend: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(prepared, "check_values", lambda problem, given: None)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        step()
    launched = [function.handle.decode().split()[-1].split("_")[0] for function in driver.launched]
    assert launched in (["write", "decode"], ["write", "decode", "merge"])
    assert all("empty" in e.name or e.name == "aten::view" for e in seen.events())


@pytest.mark.gpu
def test_the_drop_in_launches_nothing_of_torch():
    step = drop_in_step("cuda")
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        step()
        torch.cuda.synchronize()
    kernels = [e.name for e in seen.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert "xsplit_write_kv" in kernels and len(kernels) <= 3
    assert all("xsplit" in name for name in kernels)
