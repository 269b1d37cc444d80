"""The GPUs that get a wheel, and the devices that can be planned for by name."""

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Costs:
    """What the planner weighs when it sizes a grid."""

    # The time of a merge, counted in tiles that one block could read meanwhile. It doubles when
    # every team leaves a partial result.
    merge_tiles: float
    restart_tiles: int  # the time to begin a split and to merge it, counted alike
    partial_trips: int  # a byte of a partial result takes as long as this many of the cache
    merge_threads: int  # beyond this many, more threads make a merge no faster
    finisher_keys: int  # the time to launch a finisher, in keys that one block could read
    even_fit: float  # the share of the GPU to keep when teams are dropped to divide the batch


_HOPPER_COSTS = Costs(
    merge_tiles=2.25,
    restart_tiles=3,
    partial_trips=4,
    merge_threads=2**16,
    finisher_keys=72,
    even_fit=0.85,
)


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # the native backend, which is also the folder of its sources
    arch: str  # what the device reports
    compiler_arch: str
    block_shared_bytes: int
    sm_shared_bytes: int
    sm_registers: int  # 32-bit registers of one SM or CU
    wave_size: int
    checked: str
    has_wgmma: bool = False
    later_archs: tuple[str, ...] = ()  # that run its native code too, within the same limits
    # Whether the wheel also has Triton's kernels for shapes that its native ones serve.
    triton_attention: bool = True
    twin_of: str = ""
    costs: Costs = _HOPPER_COSTS  # only Hopper has been timed, so the others borrow its figures

    def __hash__(self) -> int:
        return hash(self.name)  # it keys several caches, and all the fields take long

    @property
    def wheel(self) -> str:
        return f"xsplit-{self.name}"

    @property
    def archs(self) -> tuple[str, ...]:
        return (self.arch, *self.later_archs)

    @property
    def overlaps(self) -> bool:
        """Whether it has dependent launch."""
        return capability(self.compiler_arch) >= 90

    @property
    def shipped(self) -> bool:
        return not self.twin_of


_EMULATED = "passes in emulation; not run or timed on AMD hardware"
_TWINNED = "has run as a twin on Hopper; not run or timed on its own hardware"

_SHIPPED = (
    # sm_86 and sm_89 have the least shared memory, and an A100 runs the same code.
    Target(
        "sm80", "cuda", "sm_80", "sm_80", 99 * KIB, 100 * KIB, 64 * KIB, 32, _TWINNED,
        later_archs=("sm_86", "sm_89"), triton_attention=False,
    ),
    HOPPER := Target(
        "sm90", "cuda", "sm_90", "sm_90a", 227 * KIB, 228 * KIB, 64 * KIB, 32,
        "passes on hardware", has_wgmma=True,
    ),
    Target(
        "sm100", "cuda", "sm_100", "sm_100", 227 * KIB, 228 * KIB, 64 * KIB, 32, _TWINNED,
        later_archs=("sm_103",), triton_attention=False,
    ),
    Target(
        "sm120", "cuda", "sm_120", "sm_120", 99 * KIB, 100 * KIB, 64 * KIB, 32, _TWINNED,
        later_archs=("sm_121",),
    ),
    Target("gfx942", "hip", "gfx942", "gfx942", 64 * KIB, 64 * KIB, 128 * KIB, 64, _EMULATED),
    Target("gfx950", "hip", "gfx950", "gfx950", 160 * KIB, 160 * KIB, 128 * KIB, 64, _EMULATED),
)  # fmt: skip


def capability(arch: str) -> int:
    """90 for "sm_90" or "sm_90a", and 0 for what is not NVIDIA's."""
    return int(arch.removeprefix("sm_").rstrip("af")) if arch.startswith("sm_") else 0


def _twin(target: Target) -> Target:
    """Its kernels for Hopper. An older GPU's twin is assembled from that GPU's own PTX."""
    is_older = capability(target.arch) < capability(HOPPER.arch)
    return replace(
        target,
        name=f"{target.name}twin",
        arch=HOPPER.arch,
        compiler_arch=target.compiler_arch if is_older else HOPPER.compiler_arch,
        checked=f"{target.name}'s configuration, compiled for Hopper",
        later_archs=(),
        triton_attention=False,
        twin_of=target.name,
    )


TWINS = tuple(_twin(t) for t in _SHIPPED if t.backend == "cuda" and t is not HOPPER)
TARGETS = {target.name: target for target in (*_SHIPPED, *TWINS)}


def target_for(arch: str) -> Target | None:
    """The shipped target that runs on `arch`."""
    return next((t for t in TARGETS.values() if t.shipped and arch in t.archs), None)


@dataclass(frozen=True)
class DeviceFacts:
    """What planning needs to know about a device."""

    name: str
    arch: str  # "sm_90", "gfx942", "cpu"
    sm_count: int


# A fixed count, so that CPU results do not depend on the machine's cores.
CPU = DeviceFacts("CPU", "cpu", 8)

NAMED_DEVICES = {
    facts.name: facts
    for facts in (
        DeviceFacts("H100", "sm_90", 132),
        DeviceFacts("H200", "sm_90", 132),
        DeviceFacts("A100", "sm_80", 108),
        DeviceFacts("L40S", "sm_89", 142),
        DeviceFacts("RTX 4090", "sm_89", 128),
        DeviceFacts("B200", "sm_100", 148),
        DeviceFacts("RTX 5090", "sm_120", 170),
        DeviceFacts("DGX Spark", "sm_121", 48),
        DeviceFacts("MI300X", "gfx942", 304),
        DeviceFacts("MI355X", "gfx950", 256),
    )
}
