"""The table of cache formats: its sizes, and what a new row does and does not bring."""

import pytest
import torch

import xsplit
from xsplit._eager.latents import read_latents
from xsplit._planning.kernels import split_variants
from xsplit._spec import abi, cache_formats
from xsplit._spec.cache_formats import E4M3FN, E8M0, CacheFormat, Place, Scales
from xsplit._spec.targets import TARGETS

NEW = CacheFormat("new", E4M3FN, ("sparse_decode",), Scales(E8M0, 32, Place.RECORD), 512)


@pytest.mark.parametrize(
    ("row", "dims", "sizes"),
    [
        (cache_formats.FORMATS["v4"], 0, (448, 448, 576, 584)),
        (cache_formats.FORMATS["v32"], 0, (512, 528, 656, 656)),
        (cache_formats.FORMATS["float8_e5m2"], 576, (576, 576, 576, 576)),
        (cache_formats.V41, 0, (512, 528, 528, 528)),
        (cache_formats.V41_FP4, 0, (256, 288, 288, 288)),
        (cache_formats.NVFP4, 128, (64, 64, 64, 72)),
    ],
)
def test_sizes(row, dims, sizes):
    record = row.record(dims)
    assert (record.code_bytes, record.tail_offset, record.record_bytes, record.token_bytes) == sizes


def test_the_header_has_the_sizes():
    assert "kRecordOf<Format::kV32>{512, 512, 128, 16, 528, 656, 656};" in abi.c_header()


@pytest.fixture
def new_row(monkeypatch):
    for table in (cache_formats.FORMATS, cache_formats.PACKED):
        monkeypatch.setitem(table, NEW.name, NEW)
    for module in ("_spec.formats", "_problem.writes", "_problem.sparse_kv"):
        monkeypatch.setattr(f"xsplit.{module}.SPARSE_FORMATS", (NEW.name,))


def test_a_new_row_runs_in_torch(new_row, fresh_dispatch):
    cache, values = torch.zeros(2, 4, 528, dtype=torch.uint8), torch.randn(3, 512)
    slots = torch.tensor([6, 1, 3])
    xsplit.write_latents(cache, values, slots, format="new")
    stored = read_latents(cache, slots, "new", "e4m3fn", torch.float32)
    assert torch.allclose(stored, values, rtol=2**-4, atol=2**-12)
    q = torch.zeros(3, 1, 512, dtype=torch.bfloat16)
    out = xsplit.sparse_decode(q, xsplit.SparseKV(cache, slots[:, None], format="new"))
    assert torch.equal(out[:, 0].float(), stored)


@pytest.mark.parametrize(
    ("backend", "target"), [("cuda", "sm90"), ("hip", "gfx942"), ("triton", "sm90")]
)
def test_no_kernel_claims_a_new_row(new_row, backend, target):
    with pytest.raises(xsplit.BackendError, match=r"no .*kernel for .* new cache"):
        split_variants(backend, TARGETS[target], xsplit.SparseShape(16, "new"))
