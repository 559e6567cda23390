"""Runs vLLM's CUDA wheel on a CPU, configured as on a GPU.

The scheduler, the model runner, the layers and the compiler are vLLM's own. Its compiled kernels are missing,
so Triton's interpreter runs those in Triton, and `cpu_worker` stands in for the rest.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_compile_backend(cls):
        return "inductor"

    @classmethod
    def use_custom_op_collectives(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # CpuPlatform would turn off compile ranges, and chunked prefill and prefix caching for MLA.
        vllm_config.parallel_config.worker_cls = "cpu_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.compilation_config.compile_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        super(CpuPlatform, cls).update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As CudaPlatform does for a back end that the user has chosen."""
        backend = selected_backend.get_class()
        layer = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **layer):
            raise ValueError(f"Selected backend is not valid for this configuration. Reason: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
