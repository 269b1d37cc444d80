"""The kernels of probes.hip, as variants that the build can compile."""

from pathlib import Path

from xsplit._spec.variants.variant import Variant

THREADS = 256


def probe(name, blocks_per_sm=1):
    source = str(Path(__file__).with_suffix(".hip"))
    return Variant(name, "hip", source, THREADS, blocks_per_sm, {"PROBE": name})
