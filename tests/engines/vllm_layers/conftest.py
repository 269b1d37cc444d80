"""vLLM's real layers, builders and metadata, with steps that its CPU runner cannot produce.

test_layers.py runs this folder in a process of its own, where vLLM's Triton kernels are
interpreted.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import checkpoints
import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_steps import (
    PAGE,
)

from perf.engine_step import skip_slow_start
from xsplit.integrations import vllm as plugin


@pytest.fixture(scope="session")
def configured(tmp_path_factory):
    """Enters the settings under which vLLM builds a model of some kind."""
    root = tmp_path_factory.mktemp("models")

    @contextmanager
    def enter(kind, dtype=torch.bfloat16, **options):
        if not (root / kind).exists():
            checkpoints.make(kind, root / kind, "vllm")
        config = EngineArgs(
            str(root / kind), attention_backend=plugin.backend_name(), skip_tokenizer_init=True,
            dtype=dtype, block_size=PAGE, max_model_len=1024, max_num_seqs=8, enforce_eager=True,
            max_num_batched_tokens=1024, **options,
        ).create_engine_config()  # fmt: skip
        config.kernel_config.enable_jit_warmup = False
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=3, max_num_new_slots_for_drafting=0, parallel_drafting=False,
            enable_adaptive_verification=False,
        )  # fmt: skip
        with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{root}/store", 0, "gloo")
                distributed.initialize_model_parallel()
            torch.manual_seed(0)
            yield config

    skip_slow_start()
    return enter


@pytest.fixture
def engine_prefill(monkeypatch):
    """Prefills go where they go on a GPU."""
    for kind in ("_gqa", "_mla"):
        monkeypatch.setattr(f"{plugin.__name__}.{kind}.prefill_on_xsplit", lambda: False)
