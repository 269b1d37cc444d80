"""The SGLang plugin. SGLang calls `register` in each of its processes, chosen or not."""

from typing import Any

from .._serving import refuse, require_release

NAME = "xsplit"
RELEASES = ("0.5.17", "1.0")


def register() -> None:
    """Adds the backend as `xsplit`, unless that name is taken."""
    from sglang.srt import server_args
    from sglang.srt.arg_groups.overrides import register_model_override_predicate
    from sglang.srt.layers.attention import attention_registry

    if NAME in attention_registry.ATTENTION_BACKENDS:
        return
    attention_registry.register_attention_backend(NAME)(_create)
    server_args.ATTENTION_BACKEND_CHOICES.append(NAME)
    server_args.DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append(NAME)
    server_args.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND.append(NAME)
    register_model_override_predicate(lambda architecture: True)(_keep_choice)


def _keep_choice(server_args: Any, hf_config: Any) -> dict[str, str]:
    """Runs after SGLang's rules for the model, some of which replace the chosen backend."""
    if NAME not in (server_args.attention_backend, server_args.decode_attention_backend):
        return {}
    import sglang

    require_release("SGLang", sglang.__version__, RELEASES)
    architecture = hf_config.architectures[0]
    if architecture.startswith("DeepseekV4") or getattr(hf_config, "index_topk", None):
        refuse(f"{architecture} in SGLang, which ties sparse attention to its own backends")
    return {"attention_backend": NAME} if server_args.attention_backend == NAME else {}


def _create(runner: Any) -> Any:
    from ._setup import create_backend

    return create_backend(runner)
