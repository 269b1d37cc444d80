"""The bytes of the packed caches."""

import pytest
import torch

import xsplit
from xsplit._eager.latents import read_latents

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
WIDTHS = {"v4": (512, 584), "v32": (576, 656), "plain": (576, 576)}


def blank(format, device, pages=3, page=5):
    dtype = torch.bfloat16 if format == "plain" else torch.uint8
    return torch.full((pages, page, WIDTHS[format][1]), 7, dtype=dtype, device=device)


@devices
@pytest.mark.parametrize(("fp8", "exponents"), [("e4m3fn", (119, 120)), ("e4m3fnuz", (120, 121))])
def test_known_v4_bytes(fp8, exponents, device):
    cache, x = blank("v4", device, 1, 2), torch.zeros(1, 512, device=device)
    x[0, [0, 1, 64, 448]] = torch.tensor([1, -0.5, 3, 1.5], device=device)
    xsplit.write_latents(cache, x, torch.tensor([1], device=device), format="v4", fp8=fp8)
    page = cache.flatten().tolist()
    assert [page[i] for i in (576, 577, 640, 1024, 1025)] == [0x78, 0xF0, 0x7C, 0xC0, 0x3F]
    assert tuple(page[1160:1162]) == exponents
    assert set(page[:576] + page[1152:1160]) == {7}


@devices
def test_known_v32_bytes(device):
    cache, x = blank("v32", device, 1, 1), torch.zeros(1, 576, device=device)
    x[0, [0, 1, 512]] = torch.tensor([3, -1.5, 1.5], device=device)
    xsplit.write_latents(cache, x, torch.tensor([0], device=device), format="v32")
    record = cache.flatten().cpu()
    assert record[[0, 1, 528, 529]].tolist() == [0x7E, 0xF6, 0xC0, 0x3F]
    assert torch.equal(
        record[512:528].view(torch.float32), torch.tensor([3, 1e-4, 1e-4, 1e-4]) / 448
    )


@devices
def test_v4_exponent_at_and_just_past_a_power_of_two(device):
    largest = torch.tensor([448.0 * 1024])
    x = torch.cat([largest, largest.nextafter(2 * largest)])[:, None].repeat(1, 512).to(device)
    cache = blank("v4", device, 2, 1)
    xsplit.write_latents(cache, x, torch.arange(2, device=device), format="v4")
    assert cache[:, 0, 576].tolist() == [137, 138]


@devices
@pytest.mark.parametrize("format", WIDTHS)
@pytest.mark.parametrize("slots", [[-1, 11, -1, 4], [-1, -1], []])
def test_only_the_named_slots_change(format, slots, device):
    cache, slots = blank(format, device), torch.tensor(slots, dtype=torch.int32, device=device)
    values = 100 * torch.randn(len(slots), WIDTHS[format][0], device=device).bfloat16()
    every = torch.arange(15, device=device)
    before = read_latents(cache, every, format, "e4m3fn", torch.float64)
    xsplit.write_latents(cache, values, slots, format=format)
    after = read_latents(cache, every, format, "e4m3fn", torch.float64)
    written = slots[slots >= 0]
    assert (after != before).any(1).nonzero().flatten().tolist() == sorted(written.tolist())
    torch.testing.assert_close(after[written], values[slots >= 0].double(), rtol=2**-4, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "v5"}, "format must be one of"),
        ({"format": "v32"}, r"\[pages, P, 656\]"),
        ({"fp8": "e5m2"}, "fp8 must be one of"),
        ({"values": torch.zeros(2, 576)}, r"values must have shape \[N, 512\]"),
        ({"slots": torch.tensor([0])}, "slots"),
        ({"slots": torch.tensor([0, 15])}, "row 1"),
    ],
)
def test_bad_writes_change_nothing(changes, message):
    cache = blank("v4", "cpu")
    arguments = {"values": torch.ones(2, 512), "slots": torch.tensor([0, 1]), "format": "v4"}
    with pytest.raises(ValueError, match=message):
        xsplit.write_latents(cache, **arguments | changes)
    assert (cache == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", ["e4m3fn", "e4m3fnuz"])
@pytest.mark.parametrize("format", ["v4", "v32"])
def test_a_graph_writes_the_bytes_that_the_cpu_does(format, fp8):
    sizes = torch.logspace(-9, 9, 40)[:, None]
    values, slots = (
        (torch.randn(40, WIDTHS[format][0]) * sizes).bfloat16(),
        torch.randperm(45)[:40] - 1,
    )
    want, cache = blank(format, "cpu", 9), blank(format, "cuda", 9)
    xsplit.write_latents(want, values, slots, format=format, fp8=fp8)
    live_values, live_slots = torch.zeros_like(values).cuda(), torch.full_like(slots, -1).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        xsplit.write_latents(cache, live_values, live_slots, format=format, fp8=fp8)
    live_values.copy_(values), live_slots.copy_(slots)
    graph.replay()
    assert torch.equal(cache.cpu(), want)
