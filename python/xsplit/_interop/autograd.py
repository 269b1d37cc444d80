"""Makes a backward pass through xsplit raise, where it would silently lose a gradient."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._errors import BackendError

_library = torch.library.Library("xsplit", "FRAGMENT")
_library.define("depend_on(Tensor result, Tensor[] inputs) -> Tensor")
# An operator, because torch.compile traces a backward formula while it compiles the forward pass.
_library.define("refuse_gradient(Tensor grad, SymInt[] size, ScalarType dtype) -> Tensor")


def _depend_on(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


def _refuse_gradient(grad: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    raise BackendError(
        "xsplit is for inference and has no backward pass, so it cannot give a gradient; "
        "call it under torch.no_grad(), or detach its result"
    )


def _fake_gradient(grad: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.layouts = [(value.shape, value.dtype) for value in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    return None, [torch.ops.xsplit.refuse_gradient(grad, *layout) for layout in ctx.layouts]


_library.impl("depend_on", _depend_on, "CompositeExplicitAutograd")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("xsplit::depend_on", _depend_on, lib=_library)
torch.library.register_fake("xsplit::refuse_gradient", _fake_gradient, lib=_library)
torch.library.register_autograd(
    "xsplit::depend_on", _backward, setup_context=_remember_inputs, lib=_library
)


def forbid_backward(result: Any, inputs: Iterable[Any], out: Tensor | None) -> Any:
    """Ties out, or (out, lse), which was computed without grad, to the inputs that want one."""
    wanting = [t for t in inputs if isinstance(t, Tensor) and t.requires_grad]
    if not wanting or not torch.is_grad_enabled():
        return result
    parts = result if isinstance(result, tuple) else (result,)
    tied = [torch.ops.xsplit.depend_on(part.detach(), wanting) for part in parts]
    if out is not None:
        tied[0] = out.copy_(tied[0])
    return tuple(tied) if isinstance(result, tuple) else tied[0]
