"""Each session installs what it needs and runs plain commands.

With `--no-venv` nothing is installed, and the commands run in the current environment. A session's
own torch is PyPI's, which sees no AMD GPU: docs/amd.md says what to run on one.
"""

import os
import runpy
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
# Run as a script, since importing xsplit would need torch.
_TABLES = runpy.run_path(str(ROOT / "python" / "xsplit" / "_spec" / "targets.py"))
SHIPPED = [target for target in _TABLES["TARGETS"].values() if target.shipped]
_CONSTRAINTS = ROOT / ".ci" / "constraints.txt"
_NATIVE = (".cu", ".cuh", ".hip", ".h", ".cpp")
_AMD_DRIVER = Path("/dev/kfd")
_PRINT_ARCH = """
import torch, xsplit._runtime.drivers
print(torch.cuda.is_available() and xsplit._runtime.drivers.gpu_facts(0).arch)
"""

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"


def _install_torch(session: nox.Session) -> None:
    """Alone, since GPU builds of torch ask for another Triton than the pinned one."""
    if not Path(session.bin, "torchrun").exists():
        pins = _CONSTRAINTS.read_text().splitlines()
        session.install(*(pin for pin in pins if pin.startswith(("torch", "numpy"))))


def _install(session: nox.Session, *groups: str, core: bool = True) -> None:
    """With `core`, the checkout's xsplit can be imported too."""
    if core:
        paths = [str(ROOT / "python"), os.environ.get("PYTHONPATH")]
        session.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if session.venv_backend == "none":
        return
    if core:
        _install_torch(session)
    session.install(
        f"--constraint={_CONSTRAINTS}", *nox.project.dependency_groups(PROJECT, *groups)
    )


def _kernels_for_this_gpu(session: nox.Session) -> list[str]:
    """Builds this GPU's wheel if it can, and gives the flags that use its kernels."""
    arch = str(session.run("python", "-c", _PRINT_ARCH, silent=True, stderr=None, log=False))
    target = next((target for target in SHIPPED if arch.strip() in target.archs), None)
    if arch.strip() == "False" and _AMD_DRIVER.exists():
        session.warn(
            "nox's own torch does not see the AMD GPU. Run `nox -s build-gfx942` (or gfx950), "
            "`pip install dist/*.whl` beside ROCm's torch, and `xsplit check`. See docs/amd.md."
        )
    if target is None:
        return []
    try:
        session.log(f"Building {target.wheel}, which takes some minutes the first time.")
        session.run("python", "-m", "xsplit_build", "wheel", target.name)
    except nox.command.CommandFailed:
        session.warn(f"{target.wheel} could not be built; going on without it.")
        return []
    return [f"--kernels={ROOT / 'build' / target.name / 'kernels'}"]


def _add_build_session(name: str) -> None:
    def build(session: nox.Session) -> None:
        _install(session, "build", core=False)
        session.run("python", "-m", "xsplit_build", "wheel", name, *session.posargs)

    build.__doc__ = f"Put xsplit-{name} and the core wheel in dist/. Needs no GPU."
    nox.session(name=f"build-{name}")(build)


for _target in SHIPPED:
    _add_build_session(_target.name)


@nox.session
def demo(session: nox.Session) -> None:
    """Decode a long paged batch on the best backend that this machine can build."""
    _install(session, "build")
    session.run("python", "-m", "xsplit", "demo", *_kernels_for_this_gpu(session), *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test. `-- -m "not slow"` is the two-minute subset."""
    _install(session, "dev")
    kernels = _kernels_for_this_gpu(session)
    session.run("python", "-m", "pytest", "-n2", *kernels, *session.posargs)


@nox.session
def engines(session: nox.Session) -> None:
    """Generate with vLLM and SGLang through the installed plugins, on the CPU."""
    if session.venv_backend != "none":
        _install_torch(session)
        # Most of the engines' modules are never imported.
        session.install("--no-compile", "-r", ".ci/engines-imports.txt")
        session.install("--no-compile", "--no-deps", "-r", ".ci/engines.txt", ".")
    site = {"PYTHONPATH": str(ROOT / "tests" / "engines" / "site")}
    session.run("python", "tests/engines/checkpoints.py", env=site)
    pytest = ["python", "-m", "pytest", "-n2", "-m", "not gpu", "tests/engines", *session.posargs]
    session.run("python", "perf/loopback.py", *pytest, env=site)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy, import-linter and clang-format."""
    _install(session, "dev")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    folders = (ROOT / "kernels", ROOT / "tests")
    sources = [path for folder in folders for path in folder.rglob("*") if path.suffix in _NATIVE]
    session.log(f"clang-format on {len(sources)} files")
    session.run("clang-format", "--dry-run", "--Werror", *sorted(sources), log=False)


@nox.session
def perf(session: nox.Session) -> None:
    """Time the suite beside the floor and the installed rivals, and check for regressions."""
    _install(session, "build", "perf")
    session.run("python", "-m", "perf", "survey", *_kernels_for_this_gpu(session), *session.posargs)


@nox.session(name="perf-model")
def perf_model(session: nox.Session) -> None:
    """Time a whole model's decode step."""
    _install(session, "build", "perf")
    session.run("python", "-m", "perf", "model", *_kernels_for_this_gpu(session), *session.posargs)


@nox.session(name="perf-static")
def perf_static(session: nox.Session) -> None:
    """Check every target's kernels and the planner against stored values. Needs no GPU."""
    _install(session, "build", "perf")
    session.run("python", "-m", "perf", "static", *session.posargs)
