"""A vLLM platform on which its CUDA wheel samples greedily on a CPU, with nothing compiled.

vLLM's own CPU platform ignores the chosen attention backend and needs a C++ library. This one
chooses as the CUDA platform does, and has the few operators that the runner needs in torch.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability


class PythonCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would need a CPU build of Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # The CPU platform fits these to its own MLA kernel.
        cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
        kept = cache.block_size, cache.enable_prefix_caching, scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        cache.block_size, cache.enable_prefix_caching, scheduler.max_num_batched_tokens = kept
        scheduler.enable_chunked_prefill = True
        vllm_config.compilation_config.custom_ops[:] = ["none"]
        vllm_config.parallel_config.distributed_executor_backend = "uni"


class NoMlaPrefill:
    """vLLM 0.26 builds one for every MLA layer, and has none for a CPU."""

    def __init__(self, **options):
        pass

    def clone(self):
        return self

    def prepare_metadata(self, metadata):
        pass


def install_operators():
    import vllm
    from vllm import _custom_ops
    from vllm.model_executor.layers import utils

    utils.check_cpu_sgl_kernel = lambda *args: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _custom_ops.concat_and_cache_mla = store_latents
    if vllm.__version__.startswith("0.26"):
        torch.ops._C.silu_and_mul = None  # looked up and never called
        torch.ops._C.compute_slot_mapping_kernel_impl = map_slots_in_order
        from vllm.v1.attention.backends.mla.prefill import registry

        registry.register_mla_prefill_backend(
            registry.MLAPrefillBackendEnum.FLASH_ATTN, f"{__name__}.NoMlaPrefill"
        )
        return
    from vllm import _cpu_ops
    from vllm.model_executor.determinism import batch_invariant

    batch_invariant.enable_batch_invariant_mode = lambda: None  # it installs kernels for GPUs

    for operator in (
        gather_block_table, compute_slot_mapping, prepare_prefill_inputs, prepare_pos_seq_lens,
        combine_sampled_and_draft_tokens, post_update, gumbel_sample,
    ):  # fmt: skip
        setattr(_cpu_ops, f"{operator.__name__}_cpu", operator)


def store(cache, rows, slots):
    live = slots >= 0
    pages, offsets = slots[live] // cache.shape[1], slots[live] % cache.shape[1]
    cache[pages, offsets] = rows[: len(slots)][live]


def store_latents(latents, rotary, cache, slots, *, kv_cache_dtype, scale, **_):
    rows = torch.cat([latents, rotary], dim=-1)
    if kv_cache_dtype == "fp8":
        rows = (rows / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    store(cache, rows, slots)


def owners(requests, starts):
    """For each row of a step: its request, and its place among that request's rows."""
    starts = starts[: len(requests) + 1].long()
    order = torch.repeat_interleave(starts.diff())
    return requests.long()[order], torch.arange(len(order)) - starts[order]


def gather_block_table(table, out, requests, num_blocks, padded):
    out[: len(requests)] = table[requests.long()]


def compute_slot_mapping(table, slots, requests, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    if enabled:
        owner, _ = owners(requests, starts)
        at = positions[: len(owner)]
        slots[: len(owner)] = table[owner, at // block_size] * block_size + at % block_size


def map_slots_in_order(starts, positions, table, slots, block_size):
    requests = torch.arange(len(starts) - 1)
    compute_slot_mapping(table, slots, requests, starts, positions, block_size, True, -1)


def prepare_prefill_inputs(input_ids, next_ids, requests, starts, tokens, prompt_lens, computed):
    owner, place = owners(requests, starts)
    input_ids[: len(owner)] = tokens[owner, computed[owner] + place]


def prepare_pos_seq_lens(requests, starts, computed, positions, seq_lens):
    owner, place = owners(requests, starts)
    positions[: len(owner)] = computed[owner] + place
    seq_lens.zero_()
    seq_lens[: len(requests)] = computed[requests.long()] + starts[: len(requests) + 1].diff()


def combine_sampled_and_draft_tokens(
    input_ids, requests, sampled, starts, seq_lens, prompt_lens, *_
):
    requests, last_rows = requests.long(), starts[1 : len(requests) + 1].long() - 1
    decoding = seq_lens[: len(requests)] > prompt_lens[requests]
    input_ids[last_rows[decoding]] = sampled.flatten()[requests[decoding]].to(input_ids.dtype)
    return last_rows


def post_update(requests, computed, last, bins, sampled, counts, rejected, starts, tokens, lens):
    requests = requests.long()
    computed[requests] += starts[: len(requests) + 1].diff()
    for request, token in zip(requests[counts > 0], sampled[counts > 0, 0], strict=True):
        last[request] = tokens[request, lens[request]] = token
        lens[request] += 1


def gumbel_sample(logits, *_):
    return logits.argmax(-1)
