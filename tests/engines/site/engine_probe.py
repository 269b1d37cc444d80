"""A plugin of both engines that logs the xsplit calls of every worker, and can plant a fault."""

import json
import os
from functools import cache
from pathlib import Path

OPERATORS = ("decode", "mla_decode", "sparse_decode")


def vllm_platform():
    return "vllm_on_cpu.PythonCpu" if os.environ.get("ENGINE_TEST_DEVICE") == "cpu" else None


def install_in_vllm():
    if vllm_platform():
        import vllm_on_cpu

        vllm_on_cpu.install_operators()
    install()


@cache
def install():
    import torch

    import xsplit

    if kernels := os.environ.get("ENGINE_TEST_KERNELS"):
        from xsplit._runtime import wheels

        wheels.stand_in(Path(kernels))
    if "ENGINE_TEST_FOLDER" not in os.environ:
        return
    probe = Probe(Path(os.environ["ENGINE_TEST_FOLDER"]))
    for name in OPERATORS:
        setattr(xsplit, name, probe.watch(getattr(xsplit, name)))
    probe.watch_graphs(torch.cuda.CUDAGraph)


class Probe:
    def __init__(self, folder):
        self.folder = folder
        self.captured = []

    def log(self, facts, record, replayed):
        facts = facts | {"replayed": replayed, "splits": max(map(int, record.splits()))}
        facts["shared_keys"] = record.shared_keys()
        with open(self.folder / "calls.jsonl", "a") as file:
            print(json.dumps(facts), file=file)

    def watch(self, operator):
        import torch

        import xsplit

        def watched(q, *operands, **options):
            if (self.folder / "fault").exists():
                # Every request misses its newest key.
                *caches, seq_lens, table = operands
                operands = (*caches, (seq_lens - 1).clamp(min=0), table)
                options["prefixes"] = None  # found for the right lengths
            with xsplit.trace() as records:
                result = operator(q, *operands, **options)
            facts = {name: getattr(records[0], name) for name in ("operator", "backend", "policy")}
            facts["q_len"] = options.get("max_q_len") or (q.shape[1] if q.dim() == 4 else 1)
            facts["options"] = [name for name, value in options.items() if value is not None]
            facts["cache"] = str(getattr(operands[0], "cache", operands[0]).dtype)
            if q.is_cuda and torch.cuda.is_current_stream_capturing():
                self.captured.append((facts, records[0]))
            else:
                self.log(facts, records[0], replayed=False)
            return result

        return watched

    def watch_graphs(self, graph_class):
        end, replay = graph_class.capture_end, graph_class.replay

        def capture_end(graph):
            end(graph)
            graph.xsplit_calls, self.captured = self.captured, []

        def logged_replay(graph):
            replay(graph)
            for facts, record in graph.xsplit_calls:
                self.log(facts, record, replayed=True)

        graph_class.capture_end, graph_class.replay = capture_end, logged_replay
