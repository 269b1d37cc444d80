import torch

from perf import accuracy


def test_fewer_bits_cost_more_on_both_routes():
    random = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(n, h, 64, generator=random).bfloat16() for n, h in ((2, 6), (50, 3), (50, 3))
    )
    _, *rows = accuracy.rows({0: [q, k, v]}, torch.tensor([50, 30]))
    errors = {name.strip('`"'): float(error.rstrip("%")) for name, error in rows}
    assert all(2 < errors[name] < 5 for name in ("float8_e4m3fn", "v4", "v32", "v41"))
    assert all(10 < errors[name] < 18 for name in ("NVFP4", "v41_fp4"))
