"""The narrow caches: NVFP4, fp8 latents and DeepSeek-V4.1's records; and the rarer widths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .._eager.latents import SparseKV
from .._spec.cache_formats import MIXABLE
from .._spec.formats import FP8_DTYPES, LATENT_FP8, LATENT_KEY_DIM, NVFP4_DTYPES, dtype_name
from .compare import assert_value, require
from .inputs import Call, Dense, Mla, Nvfp4, Sparse, Spec
from .invariance import batch_mates, drafts_equal_steps
from .subject import NOT_ON_HIP, PORTABLE, Case, Cases, Outcome, Subject

_BF16, _FP16, _INT64 = torch.bfloat16, torch.float16, torch.int64
_E4M3FN, _E4M3FNUZ, _E5M2 = FP8_DTYPES
_MIXED = (300, 1, 0, 70)
_MANY = tuple((37 * i * i) % 411 for i in range(60))
_STRADDLING = (67, 259, 515, 2051)  # drafts across the ends of tiles and chunks
# Stated apart from the table of formats, which these cases check.
_CODES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
Named = Iterator[tuple[str, Spec]]


def _has_cuda_kernel(spec: Spec) -> bool:
    if isinstance(spec, Sparse):
        return spec.format in MIXABLE
    if isinstance(spec, Mla):
        return (spec.kv_dtype, spec.dim) == (_E4M3FN, LATENT_KEY_DIM)
    return not isinstance(spec, Nvfp4) or spec.dim in (128, 256)


def _case(name: str, spec: Spec, run: Callable[[Subject], float | None], size: int = 0) -> Case:
    backends = NOT_ON_HIP if _has_cuda_kernel(spec) else PORTABLE
    widest = type(spec) is Dense and spec.dim == 512 and spec.kv_dtype in (_BF16, _FP16)
    return Case(f"{spec.operator}/narrow/{name}", run, size or spec.size, backends, widest=widest)


def _expect_exactly(subject: Subject, call: Call, want: Tensor) -> None:
    """Each request has one key, so out is its value. `want` broadcasts; NaN must stay NaN."""
    want = want.to(subject.device)

    def check(got: Outcome) -> None:
        finite = want.isfinite().expand_as(got.out)
        require(torch.equal(got.out.isfinite(), finite), "the wrong bytes are read as NaN or inf")
        assert_value(got.out.where(finite, 0), want.where(finite, 0))

    subject.briefly().under_each_setting(call, check)


def _every_nvfp4(width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of codes, scales and values, in which every scale byte meets every code.

    The two NaN scales come last, in rows of their own.
    """
    numbers = [byte for byte in range(256) if byte & 0x7F != 0x7F]
    blocks = width // 16
    scales = torch.tensor([*numbers, 56, 56, *[0x7F] * blocks, *[0xFF] * blocks], dtype=torch.uint8)
    codes = (torch.arange(len(scales))[:, None] + 7 * torch.arange(16)) % 16
    values = torch.tensor(_CODES)[codes] * scales.view(_E4M3FN).float()[:, None]
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return pairs.view(-1, width // 2), scales.view(-1, blocks), values.view(-1, width)


def _nvfp4_call(subject: Subject, part: str, heads: int) -> tuple[Call, Tensor]:
    """A request of one key for each row of `_every_nvfp4`, which is its `part`."""
    codes, scales, values = _every_nvfp4(128)
    spec = Nvfp4((1,) * len(codes), heads, 1, table="none", q=lambda t, h, d: h == d)
    rows = {f"{part}_cache": codes, f"{part}_block_scales": scales.view(_E4M3FN)}
    moved = {name: row[:, None, None].to(subject.device) for name, row in rows.items()}
    return spec.build(subject.device).changed(**moved), values


def _every_nvfp4_value(subject: Subject) -> None:
    call, values = _nvfp4_call(subject, "v", 2)
    _expect_exactly(subject, call, values[:, None])


def _every_nvfp4_key(subject: Subject) -> None:
    """Head h looks at dim h alone, so its lse is that dim, but for float32's rounding."""
    call, values = _nvfp4_call(subject, "k", 128)
    want = values.to(subject.device)

    def check(got: Outcome) -> None:
        close = (got.lse - want).abs() <= want.abs() * 2**-20
        require(close[:-2].all(), "a key's code or scale was misread")
        require(not got.out[-2:].isfinite().any(), "a key's NaN scale was read as a number")

    subject.briefly().under_each_setting(call.changed(scale=1.0), check)


def _each_slot_alone(cache: Tensor, subject: Subject, format: str, fp8: str = "e4m3fn") -> Call:
    slots = torch.arange(len(cache), device=subject.device)[:, None]
    main = SparseKV(cache[:, None].to(subject.device), slots, format=format, fp8=fp8)
    return Call(
        "sparse_decode", {"q": slots.new_zeros(len(cache), 2, 512, dtype=_BF16), "main": main}
    )


def _every_v41_fp4(subject: Subject) -> None:
    codes, scales, values = _every_nvfp4(512)
    call = _each_slot_alone(torch.cat([codes, scales], 1), subject, "v41_fp4")
    _expect_exactly(subject, call, values[:, None])


def _every_fp8(dtype: torch.dtype) -> Tensor:
    """Rows of 512 bytes: two with all numbers, then one for each byte that is no number."""
    every = torch.arange(256, dtype=torch.uint8)
    finite = every.view(dtype).float().isfinite()
    numbers = every[finite].repeat(5)[:1024].view(2, 512)
    return torch.cat([numbers, every[~finite, None].expand(-1, 512)])


def _every_v41(fp8: str, subject: Subject) -> None:
    """Each group has an exponent of its own."""
    codes = _every_fp8(LATENT_FP8[fp8].dtype)
    exponents = (torch.arange(16 * len(codes)).view(-1, 16) * 37 % 180 + 30).to(torch.uint8)
    factors = torch.exp2(exponents.double() - 127).repeat_interleave(32, 1)
    call = _each_slot_alone(torch.cat([codes, exponents], 1), subject, "v41", fp8)
    _expect_exactly(subject, call, (codes.view(LATENT_FP8[fp8].dtype).double() * factors)[:, None])


def _every_latent_byte(dtype: torch.dtype, subject: Subject) -> None:
    codes = _every_fp8(dtype)
    cache = torch.nn.functional.pad(codes, (0, 64))[:, None].view(dtype).to(subject.device)
    call = Mla((1,) * len(codes), 2, kv_dtype=dtype, table="none").build(subject.device)
    call = call.changed(q=torch.zeros_like(call["q"]), kv_cache=cache, kv_scale=0.25)
    _expect_exactly(subject, call, codes.view(dtype).float()[:, None] / 4)


def _exact_cases() -> Cases:
    yield _case("nvfp4-every-value", Nvfp4((34,)), _every_nvfp4_value)
    yield _case("nvfp4-every-key", Nvfp4((34,)), _every_nvfp4_key, 4400)
    yield _case("v41_fp4-every-value", Sparse((10,), format="v41_fp4"), _every_v41_fp4)
    for fp8 in LATENT_FP8:
        yield _case(f"v41-every-{fp8}-byte", Sparse((4,), format="v41"), partial(_every_v41, fp8))
    for dtype in FP8_DTYPES:
        run = partial(_every_latent_byte, dtype)
        yield _case(f"every-{dtype_name(dtype)}-byte", Mla((10,), kv_dtype=dtype), run)


def _uneven(t: Tensor, h: Tensor, d: Tensor) -> Tensor:
    """Neighbouring keys and blocks of dims differ in size, so that no scale can stand in."""
    return torch.sin(t * 12.9 + h * 5.3 + d * d * 0.37) * 2 ** ((t + 3 * (d // 16)) % 5 - 3)


def _nvfp4() -> Named:
    base = Nvfp4(_MIXED, keys=_uneven, values=_uneven)
    for layout in ("plain", "head-major", "packed", "unaligned", "unaligned-scales"):
        yield f"nvfp4-{layout}", replace(base, layout=layout, q_len=2)
    for dim, group in product((64, 128, 256), (5, 16, 27)):
        dtype = _FP16 if group == 16 else _BF16
        yield f"nvfp4-d{dim}-g{group}", Nvfp4((333, 70), 2 * group, 2, dim, dtype=dtype)
    for dim, value_dim in ((16, 16), (80, 48), (192, 128), (512, 512)):
        yield f"nvfp4-width-{dim}-{value_dim}", Nvfp4((90, 3), dim=dim, value_dim=value_dim)
    yield "nvfp4-own-dtype", replace(base, kv_dtype=NVFP4_DTYPES[0], scales="numbers")
    yield "nvfp4-flat-table", replace(base, table="flat", page=3, index_dtype=_INT64)
    yield "nvfp4-tree", replace(base, q_len=4, tree=True, table="none")
    ragged = replace(base, q_len=(3, 1, 0, 16), starts=(150, 0, 0, 7), scales="heads", sinks=True)
    yield "nvfp4-all-at-once", replace(ragged, window=200, softcap=9.0, bias_extent=33, alibi=True)
    yield "nvfp4-many-requests", Nvfp4((9000, *_MANY), layout="head-major")


def _mla() -> Named:
    for cache, (heads, dtype) in product(FP8_DTYPES, ((3, _FP16), (16, _BF16), (40, _BF16))):
        spec = Mla((333, 70), heads, dtype=dtype, kv_dtype=cache, scales="numbers")
        yield f"{dtype_name(cache)}-h{heads}", spec
    base = Mla(_MIXED, kv_dtype=_E4M3FN, scales="tensors")
    yield "fp8-ragged", replace(base, q_len=(2, 1, 0, 5), spare_tokens=1, page=3)
    yield "fp8-flat-table", replace(base, table="flat", page=1, index_dtype=_INT64)
    yield "fp8-unaligned", replace(base, layout="unaligned")
    yield "fp8-many-requests", replace(base, lens=(9000, *_MANY))
    yield "width-320", Mla(_MIXED, dim=320, q_len=2)
    yield "fp8-width-320", replace(base, dim=320, dtype=_FP16)


def _sparse() -> Named:
    base = Sparse((200, 0, 33), (70, 40, 0), skipped=0.1, sinks=True)
    for (main, extra), heads in product(product(("v41", "v41_fp4"), repeat=2), (5, 40)):
        yield (
            f"{main}+{extra}-h{heads}",
            replace(base, heads=heads, format=main, extra_format=extra),
        )
    mixed = replace(base, format="v41", extra_format="v41_fp4")
    yield "v41-fnuz", replace(mixed, fp8=("e4m3fnuz", "e4m3fn"), lists="flat", index_dtype=_INT64)
    yield "v41-unaligned", replace(mixed, aligned=False, pages=(7, 1))
    yield "v41-many-rows", replace(mixed, main=_MANY, extra=_MANY[::-1])
    plain = replace(base, format="plain", kv_scale=0.6)
    for cache, dim, heads in zip(
        (_E4M3FN, *FP8_DTYPES), (512, 576, 576, 512), (5, 16, 9, 20), strict=True
    ):
        spec = replace(plain, heads=heads, plain_dim=dim, plain_dtype=cache)
        yield f"{dtype_name(cache)}-d{dim}", replace(spec, scale_on_device=dim == 576)
    yield "fp8-unaligned", replace(plain, plain_dim=576, plain_dtype=_E4M3FN, aligned=False)


def _wide() -> Named:
    for (dim, value_dim), cache, group in product(
        ((192, 128), (512, 512)), (_BF16, _FP16, _E4M3FN, _E5M2), (5, 16)
    ):
        dtype = _FP16 if cache == _FP16 else _BF16
        spec = Dense(_MIXED, 2 * group, 2, dim, value_dim, dtype=dtype, kv_dtype=cache, sinks=True)
        yield f"{dtype_name(cache)}-d{dim}-g{group}", spec


def _against_reference(spec: Spec, subject: Subject) -> float:
    return subject.briefly().against_reference(spec.build(subject.device))


def _invariance_cases() -> Cases:
    requests: dict[str, Spec] = {
        "nvfp4": Nvfp4((3000,), 4, 1, layout="head-major", scales="heads"),
        "fp8": Mla((3000,), kv_dtype=_E4M3FN, scales="tensors"),
        "v41": Sparse((128,), (1500,), format="v41", extra_format="v41_fp4", lists="padded"),
    }
    for name, spec in requests.items():
        for policy in ("pin", "per_token"):
            yield _case(f"{name}-{policy}", spec, partial(batch_mates, spec, policy), 33000)
        if isinstance(spec, Dense):
            drafts = replace(spec, lens=_STRADDLING, q_len=4)
            yield _case(f"{name}-drafts", spec, partial(drafts_equal_steps, drafts), 12000)


def cases() -> Cases:
    yield from _exact_cases()
    for group in (_nvfp4, _mla, _sparse, _wide):
        for name, spec in group():
            yield _case(name, spec, partial(_against_reference, spec))
    yield from _invariance_cases()
