"""Attention written out, for one request's tokens in order."""

import torch


def attention(q, k, v, scale, *, visible=None, window=None, softcap=None, sinks=None, slopes=None):
    """`q [Q, H, D]` are the last of `k` and `v [S, Hkv, D]`. Gives out and lse in float64."""
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores -= torch.tensor(slopes)[:, None, None] * distance
    if visible is None:
        visible = (distance >= 0) & (distance < (window or len(k)))
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse.T


def assert_close(out, wanted):
    """Within the rounding of 16-bit weights and outputs."""
    bound = 2 * torch.finfo(out.dtype).eps * float(wanted.abs().max())
    torch.testing.assert_close(out.double(), wanted, atol=bound, rtol=0)
