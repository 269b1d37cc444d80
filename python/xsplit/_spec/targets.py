"""The GPUs that get a wheel, and the devices that can be planned for by name."""

from dataclasses import dataclass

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
    shipped: bool = True
    costs: Costs = _HOPPER_COSTS  # only Hopper has been timed, so the others borrow its figures

    def __hash__(self) -> int:
        return hash(self.name)  # it keys several caches, and all the fields take long

    @property
    def wheel(self) -> str:
        return f"xsplit-{self.name}"


_EMULATED = "passes in emulation; not run or timed on AMD hardware"

TARGETS = {
    target.name: target
    for target in (
        Target(
            "sm90", "cuda", "sm_90", "sm_90a", 227 * KIB, 228 * KIB, 64 * KIB, 32,
            "passes on hardware", has_wgmma=True,
        ),
        Target(
            "sm120", "cuda", "sm_120", "sm_120", 99 * KIB, 100 * KIB, 64 * KIB, 32,
            "passes as a twin on Hopper; not run or timed on sm_120 hardware",
        ),
        Target(
            "sm120twin", "cuda", "sm_90", "sm_90", 99 * KIB, 100 * KIB, 64 * KIB, 32,
            "sm120's configuration, compiled for Hopper", shipped=False,
        ),
        Target("gfx942", "hip", "gfx942", "gfx942", 64 * KIB, 64 * KIB, 128 * KIB, 64, _EMULATED),
        Target("gfx950", "hip", "gfx950", "gfx950", 160 * KIB, 160 * KIB, 128 * KIB, 64, _EMULATED),
    )
}  # fmt: skip


def target_for(arch: str) -> Target | None:
    """The shipped target that runs on `arch`."""
    return next((t for t in TARGETS.values() if t.shipped and t.arch == arch), None)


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
        DeviceFacts("RTX 5090", "sm_120", 170),
        DeviceFacts("MI300X", "gfx942", 304),
        DeviceFacts("MI355X", "gfx950", 256),
    )
}
