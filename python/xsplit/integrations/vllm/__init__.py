"""The vLLM plugin. vLLM calls `register` in each of its processes, chosen or not."""

from functools import wraps
from typing import Any

from .._serving import refuse, require_release

RELEASES = ("0.26", "0.35")
_PATH = f"{__name__}.Backend"


def register() -> None:
    """Adds the backend as XSPLIT, or as CUSTOM where vLLM has no other name and it is free."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    name = backend_name()
    member = AttentionBackendEnum.__members__.get(name)
    if member is not None and member.is_overridden():
        return
    register_backend(member or name, _PATH)
    if member is None:
        # A spawned process unpickles its settings before it loads plugins.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (_registered_member, ())
    _check_layers_at_start_up()


def backend_name() -> str:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return "XSPLIT" if hasattr(AttentionBackendEnum, "register") else "CUSTOM"


def _registered_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[backend_name()]


def __getattr__(name: str) -> type:
    """`Backend` is the class for the model being built: vLLM wants one for each kind of model."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm
    from vllm.config import get_current_vllm_config_or_none

    require_release("vLLM", vllm.__version__, RELEASES)
    config = get_current_vllm_config_or_none()
    model = config and config.model_config
    if not (model and model.use_mla):
        from . import _gqa, _nvfp4

        has_nvfp4 = config and config.cache_config.cache_dtype == _nvfp4.NAME
        return _gqa.Nvfp4Backend if has_nvfp4 else _gqa.GqaBackend
    if getattr(model.hf_text_config, "index_topk", None) is None:
        from ._mla import MlaBackend

        return MlaBackend
    from ._sparse import SparseBackend

    return SparseBackend


def _check_layers_at_start_up() -> None:
    """Some platforms and models pass over the chosen backend, and vLLM has no hook to see that."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    initialize = WorkerWrapperBase.initialize_from_config

    @wraps(initialize)
    def checked(worker: Any, *args: Any, **kwargs: Any) -> Any:
        _require_served(worker.vllm_config)
        return initialize(worker, *args, **kwargs)

    WorkerWrapperBase.initialize_from_config = checked


def _require_served(config: Any) -> None:
    attention = config.attention_config
    chosen = [attention.backend, *getattr(attention, "backend_per_kind", {}).values()]
    if not any(b is not None and b.is_overridden() and b.get_path() == _PATH for b in chosen):
        return
    from ._common import Traits, log

    layers = config.compilation_config.static_forward_context.values()
    used = {layer.get_attn_backend() for layer in layers if hasattr(layer, "get_attn_backend")}
    used = {backend for backend in used if not backend.is_ssm()}
    others = ", ".join(sorted(b.__name__ for b in used if not issubclass(b, Traits)))
    if not others:
        return
    if not any(issubclass(backend, Traits) for backend in used):
        refuse(
            f"{config.model_config.architecture} on {config.device_config.device_type}: "
            f"vLLM passed over the chosen attention backend and took {others}"
        )
    log.warning("vLLM runs some of this model's layers on %s, and not on xsplit", others)
