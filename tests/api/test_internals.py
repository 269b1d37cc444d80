"""xsplit works without the private functions that it likes to use."""

import os
import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import xsplit
from xsplit import _internals
from xsplit._gate import Dense, assert_close
from xsplit_build import ROOT


def test_no_other_module_uses_them():
    private = re.compile(r"\btorch\._(?!_)|environ\.(_|encodekey)|environ, \"_")
    sources = (ROOT / "python").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["_internals.py"]


def test_the_stream(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 10 + i, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda i: SimpleNamespace(cuda_stream=20 + i))
    assert _internals.stream_reader(1)() == 11
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
    assert _internals.stream_reader(1)() == 21


@pytest.mark.parametrize("public", [False, True])
def test_the_environment(monkeypatch, public):
    environ = {} if public else os.environ
    monkeypatch.setattr(_internals, "os", SimpleNamespace(environ=environ))
    read = _internals.environment_reader(["XSPLIT_POLICY"])
    seen = [read()]
    for value in ("pin", "tuned", "tuned"):
        monkeypatch.setitem(environ, "XSPLIT_POLICY", value)
        seen.append(read())
    assert len(set(seen)) == 3


def test_dispatch_modes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_len_torch_dispatch_stack")
        inside = _internals.dispatch_mode_reader()
    assert not inside()
    with FakeTensorMode():
        assert inside()


def test_calls_without_tensor_guards(monkeypatch, fresh_dispatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    for lens in ((40, 7), (40,), (40, 7), (40, 7)):
        call = Dense(lens).build(torch.device("cpu"))
        assert_close(xsplit.decode(**call.arguments, return_lse=True), call.reference())
    with pytest.raises(xsplit.ArgumentTypeError, match="q must be a plain tensor"):
        xsplit.decode(**call.arguments | {"q": torch._neg_view(call["q"])}, return_lse=True)
