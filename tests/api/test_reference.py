"""The reference against the definition, written out one number at a time, and against SDPA."""

import math

import pytest
import torch

import xsplit
from xsplit._gate import Dense

CPU = torch.device("cpu")


def by_definition(call, b, i, h):
    given = call.arguments
    q, k, v = call["q"][b, i, h].double(), call["k_cache"], call["v_cache"]
    length, q_len, head = int(call["seq_lens"][b]), call["q"].size(1), h // 2
    logits, values = [], []
    for j in range(int(given["seq_starts"][b]) if "seq_starts" in given else 0, length):
        d, column = length - q_len + i - j, j - (length - q_len)
        if "draft_mask" in given:
            if column >= 0 and not given["draft_mask"][b, i, column]:
                continue
        elif (d < 0 and given.get("causal", True)) or d >= given.get("window", math.inf):
            continue
        where = call["block_table"][b, j // 4], j % 4, head
        s = float(q @ k[where].double()) / 4 * float(given["k_scale"][head])
        if "softcap" in given:
            s = given["softcap"] * math.tanh(s / given["softcap"])
        if "rel_bias" in given and 0 <= d < given["rel_bias"].size(-1):
            s += float(given["rel_bias"][b, i, h, d])
        if "alibi_slopes" in given:
            s -= float(given["alibi_slopes"][h]) * abs(d)
        logits.append(s)
        values.append(v[where].double() * float(given["v_scale"][head]))
    total = sum(map(math.exp, logits)) + math.exp(given["sinks"][h])
    out = sum(
        (math.exp(s) / total * x for s, x in zip(logits, values, strict=True)),
        torch.zeros(16).double(),
    )
    return out, math.log(total)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tree": True, "starts": (2, 0), "softcap": 2.0},
        {"window": 6, "softcap": 1.0, "bias_extent": 4, "alibi": True},
        {"causal": False, "window": 5, "bias_extent": 30, "alibi": True, "starts": (16, 1)},
    ],
)
def test_reference_is_the_definition(options):
    call = Dense((19, 2), 4, 2, 16, q_len=3, page=4, sinks=True, scales="heads", **options).build(
        CPU
    )
    out, lse = call.reference()
    assert out.dtype == lse.dtype == torch.float64
    for index in torch.cartesian_prod(*map(torch.arange, out.shape[:3])).tolist():
        want_out, want_lse = by_definition(call, *index)
        torch.testing.assert_close(out[tuple(index)], want_out)
        assert float(lse[tuple(index)]) == pytest.approx(want_lse, abs=1e-12)


def test_mla_reference_matches_sdpa():
    q, cache = torch.randn(2, 5, 576), torch.randn(2, 40, 576)
    keys = cache[:, None].double()
    want = torch.nn.functional.scaled_dot_product_attention(
        q[:, None].double(), keys, keys[..., :512]
    )
    got = xsplit.reference.mla_decode(q, cache, torch.tensor([40, 40]))
    torch.testing.assert_close(got, want[:, 0])


def test_merge_states_joins_disjoint_keys_and_ignores_empty_parts():
    q, k, v = torch.randn(1, 2, 16), torch.randn(1, 30, 1, 16), torch.randn(1, 30, 1, 16)

    def over(begin, end):
        lens, starts = torch.tensor([end]), torch.tensor([begin])
        return xsplit.reference.decode(q, k, v, lens, seq_starts=starts, return_lse=True)

    outs, lses = map(torch.stack, zip(over(0, 7), over(7, 7), over(7, 30), strict=True))
    outs[1] = math.nan
    torch.testing.assert_close(xsplit.merge_states(outs, lses), over(0, 30))
    for count in (0, 1):
        out, lse = xsplit.merge_states(outs[1 : 1 + count].half(), lses[1 : 1 + count].float())
        assert out.dtype == torch.float16 and (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("outs", "lses", "error"),
    [
        (torch.zeros(2, 3, 8), torch.zeros(2, 4), ValueError),
        (torch.zeros(2, 8).int(), torch.zeros(2), TypeError),
        ([torch.zeros(8)], torch.zeros(1), TypeError),
    ],
)
def test_merge_states_refuses(outs, lses, error):
    with pytest.raises(error, match="outs"):
        xsplit.merge_states(outs, lses)
