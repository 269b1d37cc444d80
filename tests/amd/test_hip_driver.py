"""The AMD driver, through the real hip-python, on a stand-in for libamdhip64 that logs its calls.

hip-python binds to a runtime once, so the scripts run in processes of their own.
"""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from xsplit import BackendError
from xsplit._runtime import drivers
from xsplit._spec.targets import DeviceFacts, target_for
from xsplit_build.toolchain import run

pytest_plugins = ["emulator.fixtures"]

RUNTIME = r"""
#include <stdio.h>
#include <string.h>
#define LOG(...) (printf(__VA_ARGS__), fflush(stdout))
static int device, last_error;
int hipGetLastError() {
  int error = last_error;
  return last_error = 0, error;
}
int hipInit(unsigned flags) { return LOG("init %s\n", NAME); }
int hipGetDevice(int* to) { return *to = device, 0; }
int hipSetDevice(int to) { return device = to, 0; }
int hipModuleLoadData(void** module, const char* image) {
  if (strcmp(image, "hsaco")) return last_error = 209;
  return *module = (void*)0x10, LOG("load on %d\n", device);
}
int hipModuleGetFunction(void** function, void* module, const char* name) {
  return *function = (void*)0x20, LOG("find %s in %p\n", name, module);
}
int hipModuleLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned tx,
                          unsigned ty, unsigned tz, unsigned lds, void* stream, void** parameters,
                          void** extra) {
  if (parameters || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) return 1;
  if (!x) return last_error = 9;
  return LOG("launch %p on %d: %u,%u,%u of %u,%u,%u, lds %u, stream %p, %.*s\n", function, device,
             x, y, z, tx, ty, tz, lds, stream, (int)*(size_t*)extra[3], (char*)extra[1]);
}
"""
PRELUDE = """
import ctypes, sys, torch
from xsplit import BackendError
from xsplit._runtime import drivers
from xsplit._runtime.drivers.base import Function
runtimes = [ctypes.CDLL(path) for path in sys.argv[1:]]
torch.version.hip = "7.0"
torch._C._cuda_getCurrentRawStream = lambda index: 0x7F0000000000 + index
drivers.facts_for = lambda device: None

def attempt(step):
    try:
        step()
    except BackendError as error:
        print(error, flush=True)
    assert not any(runtime.hipGetLastError() for runtime in runtimes[-1:])

def driver():
    return drivers.driver_for(torch.device("cuda", 3))
"""


@pytest.fixture
def runtime(clang, tmp_path):
    def build(name):
        library = tmp_path / name / "lib" / "libamdhip64.so"
        library.parent.mkdir(parents=True)
        (tmp_path / "runtime.c").write_text(RUNTIME)
        run([clang, "-shared", "-fPIC", f'-DNAME="{name}"', tmp_path / "runtime.c", "-o", library])
        return library

    return build


def run_script(script, rocm, *loaded, **variables):
    pytest.importorskip("hip")
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script, *loaded],
        env=os.environ | {"ROCM_PATH": str(rocm)} | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_loads_and_launches_reach_torchs_runtime_device_and_stream(runtime):
    script = """
import os
gpu = driver()
function = Function(gpu.load(b"hsaco", "entry", 0), 256, 1024, False)
steps = [(function, (8, 38), b"arguments"), (function, (2, 1), b"one")]
gpu.submit(steps, b"long ")
attempt(lambda: gpu.load(b"other", "entry", 0))
attempt(lambda: gpu.submit([(function, (0, 1), b"")], b""))
device = ctypes.c_int(-1)
runtimes[0].hipGetDevice(ctypes.byref(device))
print("left on", device.value, os.path.basename(os.environ["ROCM_PATH"]), flush=True)
runtimes[0].hipSetDevice(3)
gpu.submit([(function, (1, 1), b"")], b"short")
"""
    launch = "launch 0x20 on 3: {},1 of 256,1,1, lds 1024, stream 0x7f0000000003, {}".format
    assert run_script(script, runtime("system").parents[1], runtime("torch")) == [
        "init torch",
        "load on 3",
        "find entry in 0x10",
        launch("8,38", "long arguments"),
        launch("2,1", "long one"),
        "the HIP runtime reported hipErrorNoBinaryForGpu; ROCm may be too old for this wheel",
        "the HIP runtime reported hipErrorInvalidConfiguration",
        "left on 0 system",
        launch("1,1", "short"),
    ]


@pytest.mark.slow
def test_a_second_runtime_is_refused(runtime):
    libraries = runtime("system"), runtime("torch")
    message = run_script("attempt(driver)", libraries[0].parents[1], *libraries)[-1]
    assert "two HIP runtimes" in message and all(str(path) in message for path in libraries)


@pytest.mark.slow
def test_the_advice_finds_a_runtime_with_any_hip_python(runtime):
    folder = runtime("named").parent
    assert run_script("attempt(driver)", folder.parent, LD_LIBRARY_PATH=str(folder)) == [
        "init named"
    ]


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.hip) or Path("/opt/rocm").exists(), reason="ROCm is here")
def test_a_missing_runtime_says_what_to_install(tmp_path):
    (message,) = run_script("attempt(driver)", tmp_path)
    assert "found no HIP runtime" in message and "install a ROCm build of torch" in message
    assert "LD_LIBRARY_PATH" in message


def test_missing_bindings_say_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setitem(sys.modules, "hip", None)
    monkeypatch.delitem(sys.modules, "xsplit._runtime.drivers.hip", raising=False)
    with pytest.raises(BackendError, match="pip install hip-python"):
        drivers.driver_for.__wrapped__(torch.device("cuda", 0))


def test_facts_drop_the_features_from_rocms_arch_name(monkeypatch):
    found = SimpleNamespace(
        name="AMD Instinct MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        major=9,
        minor=4,
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
    facts = drivers.gpu_facts(0)
    assert facts == DeviceFacts("AMD Instinct MI300X", "gfx942", 304)
    assert target_for(facts.arch).wheel == "xsplit-gfx942"
