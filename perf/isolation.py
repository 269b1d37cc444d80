"""Runs jobs in a child process, so that a step that faults the GPU or crashes loses only itself."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from xsplit._runtime import wheels as _wheels

from . import gpu

WHOLE = "the whole case"
START_METHOD = "spawn"  # CUDA does not survive a fork
_DIED = "it ended the process"
_MOST_REASON = 200

T = TypeVar("T")
Record = dict[str, Any]
Failures = dict[str, str]  # the reason, by step


class Outcome(NamedTuple):
    record: Record | None
    failures: Failures


class Attempt:
    """Runs a job's steps by name. A step that has failed once gives None from then on."""

    def __init__(self, failures: Failures, parent: Connection) -> None:
        self.failures, self._parent = failures, parent
        self._running: list[str] = []

    def __call__(self, name: str, step: Callable[[], T]) -> T | None:
        if name in self.failures:
            return None
        self._running.append(name)
        self._name_suspect()
        try:
            result: T | None = step()
            gpu.wait()
        except Exception as error:
            result, reason = None, f"{type(error).__name__}: {error}"
            self.failures[name] = " ".join(reason.split())[:_MOST_REASON]
        if name in self.failures and not _gpu_works():
            self._parent.send(self.failures)
            os._exit(1)
        self._running.pop()
        self._name_suspect()
        return result

    def _name_suspect(self) -> None:
        """Tells the parent what has failed if the process dies now."""
        self._parent.send(dict.fromkeys(self._running[-1:], _DIED) | self.failures)


Job = Callable[[Attempt], Record]


def _gpu_works() -> bool:
    """A fault spoils the context, and a broken capture the allocator and the random generator."""
    try:
        gc.collect()
        torch.cuda.empty_cache()
        torch.randn(1, device=gpu.current()).item()
    except Exception:
        return False
    return True


def _afresh(job: Job, attempt: Attempt) -> Record:
    torch.cuda.empty_cache()
    return job(attempt)


def _serve(parent: Connection, jobs: list[Job], failures: Failures, kernels: Path | None) -> None:
    if kernels:
        _wheels.stand_in(kernels)
    for job in jobs:
        attempt = Attempt(failures, parent)
        parent.send(Outcome(attempt(WHOLE, partial(_afresh, job, attempt)), failures))
        failures = {}


def _messages(jobs: list[Job], failures: Failures, kernels: Path | None) -> Iterator[Any]:
    """What one child sends, until it ends."""
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, jobs, failures, kernels))
    child.start()
    sender.close()
    try:
        while True:
            yield receiver.recv()
    except EOFError:
        return
    finally:
        child.kill()
        child.join()


def outcomes(jobs: list[Job], kernels: Path | None = None) -> Iterator[Outcome]:
    """One for each job. A job whose step ended the process runs again, without that step."""
    done = 0
    failures: Failures = {}
    while done < len(jobs):
        known = failures
        for message in _messages(jobs[done:], failures, kernels):
            if not isinstance(message, Outcome):
                failures = message
                continue
            yield message
            done, known, failures = done + 1, {}, {}
            if done == len(jobs):
                return
        if failures == known or WHOLE in failures:
            yield Outcome(None, {WHOLE: _DIED} | failures)
            done, failures = done + 1, {}
