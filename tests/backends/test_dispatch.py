"""Every mix of GPUs and wheels ends in the right backend, or says what to install."""

import argparse
import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from fake_gpus import Machine

import xsplit
from xsplit._cli import info
from xsplit._gate import Dense, Mla, Sparse
from xsplit._planning.small import SmallLaunch
from xsplit._runtime import dispatch, small, wheels
from xsplit._runtime.backends import triton as triton_backend
from xsplit._spec.targets import TARGETS, TWINS
from xsplit._spec.variants.triton_small import MERGE_STATES

pytestmark = pytest.mark.filterwarnings("error::xsplit.FallbackWarning")

SHAPE = xsplit.GqaShape(8, 2, 128, torch.bfloat16)
SHIPPED = [target for target in TARGETS.values() if target.shipped]
# Written out, so that a slip in the table of targets shows.
WHEEL_OF = {
    **dict.fromkeys(("sm_80", "sm_86", "sm_89"), "sm80"),
    "sm_90": "sm90",
    **dict.fromkeys(("sm_100", "sm_103"), "sm100"),
    **dict.fromkeys(("sm_120", "sm_121"), "sm120"),
    "gfx942": "gfx942",
    "gfx950": "gfx950",
}
TRITON_AHEAD = ("sm_90", "sm_120", "gfx942", "gfx950")
every_arch = pytest.mark.parametrize(
    ("arch", "target"), [(arch, TARGETS[name]) for arch, name in WHEEL_OF.items()], ids=WHEEL_OF
)
SMALL_LAUNCH = SmallLaunch(MERGE_STATES, (1, 1), ("out", "lse"), b"")
CALLS = (Dense((3000,)), Mla((3000,)), Sparse((2048,)))


@pytest.fixture
def machine(monkeypatch, tmp_path, fresh_dispatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    # The JIT's code objects are as fake as the wheels'.
    compiler = SimpleNamespace(jit=lambda t, v: (f"JIT triton {v.name} {t.arch}".encode(), "e", 0))
    monkeypatch.setitem(sys.modules, "xsplit._kernels.triton.compiler", compiler)
    return Machine(monkeypatch, tmp_path)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def plan(gpu=0, shape=SHAPE, **options):
    return xsplit.plan(shape, max_rows=4, device=f"cuda:{gpu}", **options)


def origin(gpu=0, shape=SHAPE, backend=None):
    return dispatch.choose(shape, torch.device("cuda", gpu), backend).backend.describe(shape)


def call(spec, **options):
    """The backend that served."""
    built = spec.build(torch.device("cpu"))
    with xsplit.trace() as records:
        getattr(xsplit, built.operator)(**built.arguments, **options)
    return records[0].backend


def builders(gpu):
    """The target of each code object that was loaded, or "JIT"."""
    return {image.decode().split()[0] for image in gpu.loaded}


def sources(functions):
    """The target and the backend that each fake code object was built for."""
    return {tuple(function.handle.decode().split()[:2]) for function in functions}


@every_arch
def test_the_matching_wheel_serves_natively(machine, arch, target):
    gpu = machine.plug(arch)
    machine.install(target.name)
    assert [call(spec) for spec in CALLS] == [target.backend] * 3
    assert sources(gpu.launched) == {(target.name, target.backend)}


@pytest.mark.parametrize("arch", TRITON_AHEAD)
def test_the_wheels_triton_kernels_need_no_triton(machine, without_triton, arch):
    gpu, name = machine.plug(arch), WHEEL_OF[arch]
    machine.install(name)
    assert [call(spec, backend="triton") for spec in CALLS] == ["triton"] * 3
    assert sources(gpu.launched) == {(name, "triton")}
    assert origin(backend="triton") == f"ahead of time, from xsplit-{name}"


@pytest.mark.parametrize("arch", [arch for arch in WHEEL_OF if arch not in TRITON_AHEAD])
def test_elsewhere_triton_compiles_for_the_gpus_own_arch(machine, arch):
    gpu, name = machine.plug(arch), WHEEL_OF[arch]
    machine.install(name)
    assert call(CALLS[0], backend="triton") == "triton"
    assert re.match(f"JIT, since .* xsplit-{name}", origin(backend="triton"))
    split_kernels = [image.decode().split() for image in gpu.loaded if b"merge" not in image]
    assert {tuple(words[::3]) for words in split_kernels} == {("JIT", arch)}


@every_arch
def test_the_small_kernels_come_from_the_wheel_where_its_code_runs(machine, arch, target):
    gpu = machine.plug(arch)
    machine.install(target.name)
    small.bind(SMALL_LAUNCH, ["out", "lse"], torch.device("cuda", 0), "triton")
    assert builders(gpu) == {"JIT" if arch in ("sm_103", "sm_121") else target.name}


@every_arch
def test_of_several_wheels_only_the_gpus_own_is_loaded(machine, arch, target):
    gpu = machine.plug(arch)
    for other in SHIPPED:
        machine.install(other.name)
    assert call(CALLS[0]) == target.backend
    assert builders(gpu) == {target.name}


@every_arch
@pytest.mark.parametrize("with_another", [True, False], ids=["another's wheel", "no wheel"])
def test_without_its_wheel_a_gpu_is_told_which_to_build(machine, arch, target, with_another):
    gpu, other = machine.plug(arch), "sm80" if arch == "sm_90" else "sm90"
    if with_another:
        machine.install(other)
    found = rf" \(only xsplit-{other}\)" if with_another else ""
    advice = f"{target.wheel} is not installed{found};.*nox -s build-{target.name}"
    with pytest.warns(xsplit.FallbackWarning, match=advice):
        assert plan().backend == "triton"
    with pytest.raises(xsplit.BackendError, match=advice):
        plan(backend=target.backend)
    assert origin().startswith("JIT")
    assert builders(gpu) == {"JIT"}


@every_arch
def test_a_build_folder_stands_in_on_each_arch_of_its_target(machine, monkeypatch, arch, target):
    gpu = machine.plug(arch)
    wheels.stand_in(machine.install(target.name))
    monkeypatch.setattr(wheels, "installed", dict)
    assert plan().backend == target.backend and builders(gpu) == {target.name}


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.name)
def test_a_twin_serves_hopper_only_as_a_stand_in(machine, twin):
    gpu, folder = machine.plug("sm_90"), machine.install(twin.name)
    with pytest.raises(xsplit.BackendError, match="xsplit-sm90 is not installed"):
        plan(backend="cuda")
    wheels.stand_in(folder)
    assert [call(spec) for spec in CALLS] == ["cuda"] * 3
    assert sources(gpu.launched) == {(twin.name, "cuda")}
    assert origin(backend="triton").startswith("JIT")


@every_arch
def test_info_names_the_gpus_wheel_and_how_it_was_checked(machine, capsys, arch, target):
    machine.plug(arch)
    machine.install(target.name)
    info.run(argparse.Namespace())
    told = capsys.readouterr().out
    assert f"{arch}, 100 SMs\n  {target.name}: {target.checked}" in told
    assert f"ahead of time, from {target.wheel}" in told and "unusable" not in told


def test_the_fallback_warns_once(machine):
    machine.plug("sm_90")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan(), plan(), plan(shape=xsplit.MlaShape(16, torch.bfloat16))
    assert [warning.category for warning in caught] == [xsplit.FallbackWarning]


@pytest.mark.parametrize("arch", ["sm_87", "sm_110", "gfx1100"])
def test_a_gpu_with_no_wheel_gets_the_jit(machine, arch):
    gpu = machine.plug(arch)
    for target in SHIPPED:
        machine.install(target.name)
    with pytest.warns(xsplit.FallbackWarning, match=f"no arch wheel for {arch}"):
        assert plan().backend == "triton"
    assert origin() == f"JIT, since xsplit has no arch wheel for {arch}"
    assert builders(gpu) == {"JIT"}


def test_with_no_wheel_and_no_triton_torch_serves(machine, without_triton):
    machine.plug("sm_80")
    with pytest.warns(xsplit.FallbackWarning, match="pip install triton"):
        assert call(Dense((100,))) == "torch"
    with pytest.raises(xsplit.BackendError, match="pip install triton"):
        plan(backend="triton")


def test_a_wheel_that_does_not_match_the_core_is_refused_by_name(machine):
    gpu = machine.plug("sm_90")
    machine.install("sm90", stale=("cuda", "triton"))
    advice = "xsplit-sm90 .* was built from other cuda sources.*nox -s build-sm90"
    with pytest.warns(xsplit.FallbackWarning, match=advice):
        assert plan().backend == "triton"
    assert origin().startswith("JIT, since xsplit-sm90")
    assert builders(gpu) == {"JIT"}


def test_an_unreadable_manifest_says_what_to_install(machine):
    machine.plug("gfx942")
    (machine.install("gfx942") / "manifest.json").write_text('{"format": 1, "kern')
    with pytest.warns(xsplit.FallbackWarning, match="cannot be read.*nox -s build-gfx942"):
        assert plan().backend == "triton"


def truncate(folder, pattern):
    for path in folder.glob(pattern):
        path.write_bytes(path.read_bytes()[:-3])


def test_a_truncated_native_kernel_never_reaches_the_driver(machine):
    gpu = machine.plug("sm_90")
    truncate(machine.install("sm90"), "cuda-*")
    with pytest.warns(xsplit.FallbackWarning, match="is damaged.*nox -s build-sm90"):
        assert call(CALLS[0]) == "triton"
    assert {image.decode().split()[1] for image in gpu.loaded} == {"triton"}
    assert sources(gpu.launched) == {("sm90", "triton")}


def test_a_truncated_triton_kernel_gives_way_to_the_jit(machine):
    gpu = machine.plug("sm_90")
    truncate(machine.install("sm90"), "triton-*")
    assert origin(backend="triton").startswith("JIT")
    assert "is damaged" in origin(backend="triton")
    assert builders(gpu) == {"JIT"}


def test_a_driver_too_old_for_the_wheel_says_so(machine):
    gpu = machine.plug("sm_90")
    machine.install("sm90")
    gpu.refuses = lambda image: image.startswith(b"sm90")
    with pytest.warns(xsplit.FallbackWarning, match="install a newer GPU driver"):
        assert plan().backend == "triton"
    assert origin().startswith("JIT")
    with pytest.raises(xsplit.BackendError, match="install a newer GPU driver"):
        plan(backend="cuda")


@pytest.mark.parametrize("wheel", [True, False])
def test_a_driver_that_refuses_tritons_code_too_leaves_torch(machine, wheel):
    gpu = machine.plug("sm_90")
    if wheel:
        machine.install("sm90")
    gpu.refuses = lambda image: True
    reason = "did not load .* as Triton compiled it .*CUDA_ERROR_INVALID_IMAGE"
    with pytest.warns(xsplit.FallbackWarning, match=reason):
        assert call(Dense((100,))) == plan().backend == "torch"
    with pytest.raises(xsplit.BackendError, match=reason):
        plan(backend="triton")


def test_a_split_kernel_that_does_not_load_leaves_torch_unless_triton_was_asked_for(machine):
    gpu = machine.plug("sm_90")
    gpu.refuses = lambda image: b"merge" not in image
    with pytest.warns(xsplit.FallbackWarning) as caught:
        assert call(Dense((100,))) == "torch"
        planned = plan()
    assert "did not load decode_" in str(caught[-1].message) and not gpu.launched
    for asked in ({"backend": "triton"}, {"plan": planned}):
        with pytest.raises(xsplit.BackendError, match="did not load decode_"):
            call(Dense((100,)), **asked)


def test_the_advice_on_rocm_names_its_own_triton(machine, without_triton, monkeypatch):
    machine.plug("gfx942")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(xsplit.BackendError, match="install `triton-rocm`"):
        plan(backend="triton")


def test_a_driver_too_old_for_nvcc_alone_keeps_the_wheels_triton_kernels(machine):
    gpu = machine.plug("sm_90")
    machine.install("sm90")
    gpu.refuses = lambda image: b" cuda " in image
    with pytest.warns(xsplit.FallbackWarning, match="install a newer GPU driver"):
        assert call(CALLS[0]) == "triton"
    assert sources(gpu.launched) == {("sm90", "triton")}


def test_two_different_gpus_each_get_their_own(machine):
    hopper, blackwell = machine.plug("sm_90", 132), machine.plug("sm_120", 170)
    machine.install("sm90"), machine.install("sm120")
    for backend in (None, "triton"):
        plans = [plan(gpu, backend=backend) for gpu in (0, 1, 0)]
        assert [made.backend for made in plans] == [backend or "cuda"] * 3
        assert [made.device.arch for made in plans] == ["sm_90", "sm_120", "sm_90"]
    assert {image.split()[0] for image in hopper.loaded} == {b"sm90"}
    assert {image.split()[0] for image in blackwell.loaded} == {b"sm120"}
    with pytest.raises(xsplit.ArgumentError, match=r"plan is for .*sm_120"):
        call(CALLS[0], plan=plan(1))


def test_one_gpus_missing_wheel_does_not_slow_the_other(machine):
    machine.plug("sm_80"), machine.plug("sm_90")
    machine.install("sm90")
    with pytest.warns(xsplit.FallbackWarning, match="xsplit-sm80"):
        assert plan(0).backend == "triton"
    assert plan(1).backend == "cuda"


def test_two_alike_gpus_each_load_their_own_kernels(machine):
    first, second = machine.plug("sm_90"), machine.plug("sm_90")
    machine.install("sm90")
    plan(0), plan(1)
    assert first.loaded == second.loaded != []


def test_shapes_without_a_native_kernel_pass_down(machine):
    machine.plug("sm_90")
    machine.install("sm90")
    odd = xsplit.GqaShape(8, 2, 96, torch.bfloat16)
    with pytest.warns(xsplit.FallbackWarning, match="widths 96/96"):
        assert plan(shape=odd).backend == "triton"
    assert origin(shape=odd).startswith("JIT")
    with pytest.warns(xsplit.FallbackWarning, match="needs bfloat16 or float16"):
        assert plan(shape=xsplit.GqaShape(8, 2, 128, torch.float32)).backend == "torch"


def test_the_other_vendors_backend_is_refused(machine):
    machine.plug("gfx942")
    machine.install("gfx942")
    with pytest.raises(xsplit.BackendError, match="NVIDIA"):
        plan(backend="cuda")


def test_a_plan_made_with_the_wheel_holds_without_it(machine, fresh_dispatch):
    machine.plug("sm_90")
    by_jit = plan(backend="triton")
    machine.install("sm90")
    fresh_dispatch()
    assert origin(backend="triton").startswith("ahead of time")
    assert plan(backend="triton") == by_jit


def test_a_missing_variant_without_triton_says_what_to_install(machine, without_triton):
    machine.plug("sm_90")
    machine.install("sm90")
    with pytest.raises(xsplit.BackendError, match=r"unaligned is not in.*pip install triton"):
        call(Dense((100,), layout="unaligned"), backend="triton")


def test_the_interpreter_does_not_stand_in_for_the_jit(machine, monkeypatch):
    machine.plug("sm_80")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(xsplit.BackendError, match="cannot compile while TRITON_INTERPRET"):
        triton_backend.TritonBackend(torch.device("cuda", 0)).kernels(SHAPE)


def test_info_tells_ahead_of_time_from_jit(machine, monkeypatch, capsys):
    machine.plug("sm_90")
    machine.install("sm90")
    monkeypatch.setenv("XSPLIT_BACKEND", "triton")
    info.run(argparse.Namespace())
    lines = capsys.readouterr().out.splitlines()
    assert "ahead of time" in next(line for line in lines if "bf16, width 128" in line)
    assert "JIT" in next(line for line in lines if "width 96" in line)
