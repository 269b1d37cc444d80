"""The native kernels of the AMD wheels, executed in the emulator."""

import json
import re
from dataclasses import replace

import pytest
import torch
from emulator import costs
from emulator.cases import CPU, check_variant, every_target, gate_cases, split_variants

import xsplit
from xsplit._cli import main
from xsplit._gate import Dense, Mla, Sparse, Subject, assert_close, assert_same_bits
from xsplit._spec.formats import FP8_DTYPES, HALF_DTYPES
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants import variants

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]

HIP = Subject("hip", CPU)
# One way of splitting from each of the schedule's three modes.
THREE_MODES = replace(
    HIP, settings=({"policy": "tuned"}, {"policy": "per_token"}, {"policy": "pin", "num_splits": 3})
)
# The kernels have two heights, and the long cases take seconds each.
EXTREMES = r"/extreme/(?!.*-(g(16|60|120)|h(16|27))$)(?!tiny-weights.*(d128|d256|h5))"
HUGE = 2**31 - 1


@every_target
@pytest.mark.parametrize("case", gate_cases("hip", "/exact/", 131072))
def test_exact_case(emulate, target, case):
    driver = emulate(target)
    case.run(HIP)
    assert driver.launched or "capacity" in case.name


@every_target
@pytest.mark.parametrize("case", gate_cases("hip", "/random/", 5500))
def test_random_case(emulate, target, case):
    emulate(target)
    assert case.run(THREE_MODES) > 0


# The v4 cases take minutes each; test_latent_rows_ignore_their_batch has shorter ones.
@every_target
@pytest.mark.parametrize("case", gate_cases("hip", "/invariance/(?!.*(-h(64|128)|v4-h16))", 40000))
def test_invariance(emulate, target, case):
    driver = emulate(target)
    case.run(HIP)
    assert driver.launched


@every_target
@pytest.mark.parametrize("case", gate_cases("hip", EXTREMES, 40000, needs_gpu=True))
def test_extreme_case(emulate, unchecked, target, case):
    driver = emulate(target)
    case.run(HIP)
    assert driver.launched


@pytest.mark.parametrize(("target", "variant"), split_variants("hip"))
def test_every_variant_splits_and_matches_the_reference(emulate, target, variant):
    check_variant(emulate(target), variant)


@every_target
@pytest.mark.parametrize("policy", ["pin", "per_token"])
@pytest.mark.parametrize(
    ("alone", "crowd"),
    [
        (Mla((700,), seeds=(7,)), Mla((90, 700, 1500), q_len=(5, 1, 2), page=3, seeds=(1, 7, 2))),
        (
            Sparse((90,), (600,), seeds=(7,)),
            Sparse((0,) * 5 + (90, 900), (3,) * 5 + (600, 0), seeds=(1,) * 5 + (7, 2)),
        ),
    ],
    ids=["mla_decode", "sparse_decode"],
)
def test_latent_rows_ignore_their_batch(emulate, target, policy, alone, crowd):
    emulate(target)
    own, together = (HIP.run(spec.build(CPU), policy=policy) for spec in (alone, crowd))
    assert own.splits[0] > 1
    assert_same_bits((together.out[5:6], together.lse[5:6]), own.pair, "in a batch")


@every_target
@pytest.mark.parametrize(
    "spec",
    [Dense((30000, 100, 0, 7), 4, 1, 64), Mla((5000, 100)), Sparse((128,), (3000,))],
    ids=lambda spec: spec.operator,
)
def test_a_long_request_spreads_over_the_real_count_of_cus(emulate, target, spec):
    emulate(target, cus=None)
    call = spec.build(CPU)
    outcome = HIP.run(call)
    assert outcome.splits[0] > 16
    assert_close(outcome.pair, call.reference(), call.tolerance)


@every_target
@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
def test_a_batch_of_more_requests_than_a_wave_has_lanes(emulate, target, policy):
    emulate(target)
    call = Dense(tuple(37 * i * i % 97 + 900 * (i == 140) for i in range(150)), 4, 1, 64).build(CPU)
    outcome = HIP.run(call, policy=policy)
    assert outcome.splits[140] > 1
    assert_close(outcome.pair, call.reference())


@pytest.mark.parametrize(("target", "depth"), [("gfx942", 16), ("gfx950", 32)])
@pytest.mark.parametrize(
    "name", ["decode_bfloat16_d128_r16", "decode_float16_e4m3fn_d64_r32", "mla_bfloat16_d576_r16"]
)
def test_the_main_loop_loads_16_bytes_a_lane_ahead_of_their_use(emulate, target, depth, name):
    variant = next(v for v in variants(TARGETS[target], "hip") if v.name == name)
    loop = costs.main_loop(emulate(target), variant)

    def per_kibibyte(pattern):
        return sum(count for text, count in loop.items() if re.match(pattern, text))

    assert per_kibibyte("v_mfma") == per_kibibyte(f"v_mfma_f32_16x16x{depth}_") > 0
    if name.startswith("decode"):
        assert per_kibibyte("global_load_dwordx4") == pytest.approx(1)
        assert not per_kibibyte(r"s_barrier|s_waitcnt.*vmcnt\(0\)")
    else:
        assert per_kibibyte("global_load_dwordx4") == pytest.approx(512 / 576)
        assert per_kibibyte("s_barrier") == pytest.approx(4 * 1024 / (variant.tile * 1152))


@every_target
@pytest.mark.parametrize(
    "family",
    [
        "mla_bfloat16_d576",
        "mla_float16_d576",
        "sparse_bfloat16_d512",
        "sparse_v4_d512",
        "sparse_v32_d576",
    ],
)
def test_the_arithmetic_of_64_rows_stays_within_its_budget(emulate, target, family):
    variant = next(v for v in variants(TARGETS[target], "hip") if v.name == f"{family}_r64")
    loop = costs.main_loop(emulate(target), variant, "e4m3fnuz" if target == "gfx942" else "e4m3fn")
    assert costs.vector_load(loop, target) <= (0.85 if "float16" in family else 1.6)


@every_target
def test_the_manuals_table_is_current(emulate, target):
    driver, page = emulate(target), costs.PAGE.read_text()
    if costs.built_with(target) not in page:
        pytest.skip("the table is of another compiler's code")
    assert costs.table(driver) in page, "run `PYTHONPATH=tests python -m emulator.costs`"


def test_the_check_command_writes_a_report_to_send_back(emulate, tmp_path):
    emulate("gfx942", cus=None)
    path = tmp_path / "check.json"
    assert main(["check", "--device=cpu", "--only=page-tail", f"--report={path}"]) == 0
    report = json.loads(path.read_text())
    assert (report["backend"], report["device"]["arch"]) == ("hip", "gfx942")
    assert {case["state"] for case in report["cases"]} == {"passed"}


def test_dispatch_prefers_the_native_kernels(emulate):
    emulate("gfx942")
    with xsplit.trace() as records:
        xsplit.decode(**Dense((40,)).build(CPU).arguments)
    assert [record.backend for record in records] == ["hip"]


@every_target
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
def test_every_fp8_byte_as_key_and_as_value(emulate, target, dtype, fp8):
    """A request has one key, so its lse is its score and its out is its value."""
    emulate(target)
    stored = torch.arange(256, dtype=torch.uint8)
    values = stored.view(fp8).float()
    lengths = torch.ones(256, dtype=torch.int32)
    # Each byte takes its turn at another place in the key.
    q = torch.eye(64).repeat(4, 1)[:, None]
    keys = (q * stored[:, None, None]).to(torch.uint8)[:, None].view(fp8)
    with xsplit.trace() as records:
        _, lse = xsplit.decode(q.to(dtype), keys, keys, lengths, scale=2.0**-16, return_lse=True)
        all_bytes = stored.view(fp8).view(4, 1, 1, 64)
        zeros = torch.zeros_like(all_bytes)
        out = xsplit.decode(q[:4].to(dtype), zeros, all_bytes, lengths[:4])
    assert [record.backend for record in records] == ["hip", "hip"]
    torch.testing.assert_close(out.flatten().float(), values, rtol=0, atol=0, equal_nan=True)
    numbers = ~values.isinf()
    torch.testing.assert_close(
        lse.flatten()[numbers] * 2**16, values[numbers], rtol=1e-6, atol=0, equal_nan=True
    )


def _with(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


@every_target
@pytest.mark.parametrize("kind", [Dense, Mla])
@pytest.mark.parametrize(
    ("table", "name", "index"),
    [
        ("rows", "seq_lens", 1),
        ("rows", "block_table", (1, 0)),
        ("flat", "seq_lens", 1),
        ("flat", "page_indptr", 1),
        ("none", "seq_lens", 1),
    ],
)
def test_a_bad_length_or_page_spoils_only_its_row(
    emulate, unchecked, target, kind, table, name, index
):
    emulate(target)
    call = kind((200, 150), table=table).build(CPU)
    want = [part[:1] for part in call.reference()]
    for value in (HUGE, -1, -HUGE, 1000):
        (out, lse), _ = HIP.launch(call.changed(**{name: _with(call[name], index, value)}))
        assert_close((out[:1], lse[:1]), want)


@every_target
@pytest.mark.parametrize("policy", ["tuned", "pin"])
@pytest.mark.parametrize("bounds", [(0, 2, 9, HUGE), (0, 2, HUGE, 6), (0, 2, 7, 7)])
def test_bad_query_bounds_stay_inside_out_and_scratch(emulate, unchecked, target, policy, bounds):
    emulate(target)
    call = Dense((700, 30, 600), q_len=(2, 2, 2), spare_tokens=3).build(CPU)
    bad = call.changed(cu_seqlens_q=torch.tensor(bounds, dtype=torch.int32))
    plan = HIP.plan(call, policy=policy)
    # Records that no request writes then claim every split from 0 to 2**31 - 1.
    plan.scratch[: 9 * 8].view(torch.int32).view(9, 2)[:] = torch.tensor([0, HUGE])
    (out, lse), _ = HIP.launch(bad, plan=plan)
    assert_close((out[:2], lse[:2]), [part[:2] for part in call.reference()])


@every_target
@pytest.mark.parametrize(
    ("lists", "name", "index"), [("lengths", "lengths", 1), ("flat", "indptr", 2)]
)
def test_a_bad_list_length_spoils_only_its_row(emulate, unchecked, target, lists, name, index):
    emulate(target)
    call = Sparse((300, 40), (20, 30), lists=lists).build(CPU)
    want = [part[:1] for part in call.reference()]
    for value in (HUGE, -1, 1000):
        parts = {
            part: replace(call[part], **{name: _with(getattr(call[part], name), index, value)})
            for part in ("main", "extra")
        }
        (out, lse), _ = HIP.launch(call.changed(**parts))
        assert_close((out[:1], lse[:1]), want)


@every_target
def test_empty_caches_and_tables_are_never_read(emulate, target):
    emulate(target)
    q = torch.ones(2, 8, 512, dtype=torch.bfloat16)
    indices = torch.tensor([[0, -1], [5, 1]])
    no_slots = xsplit.SparseKV(torch.empty(0, 4, 584, dtype=torch.uint8), indices, format="v4")
    no_pages = torch.empty(0, 16, 2, 128, dtype=torch.bfloat16)
    no_keys = (torch.zeros(2, dtype=torch.int32), torch.empty(2, 0, dtype=torch.int32))
    with xsplit.trace() as records:
        results = [
            xsplit.sparse_decode(q, no_slots, no_slots, return_lse=True),
            xsplit.decode(q[..., :128], no_pages, no_pages, *no_keys, return_lse=True),
        ]
    assert [record.backend for record in records] == ["hip", "hip"]
    for out, lse in results:
        assert not out.any() and lse.isneginf().all()
