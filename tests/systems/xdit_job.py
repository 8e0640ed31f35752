"""One rank of a job that makes images with Flux under PipeFusion."""

from functools import partial
from unittest.mock import patch

import diffusers
import flash_attn_2_cuda
import torch
from systems.flux import TEXT_WIDTH, flux

from systems import ranks, xdit_on_cpu

PATCHES = 8
SIZE = {"height": 4 * PATCHES, "width": 8}


def build_pipeline():
    attention = xdit_on_cpu.start()
    from xfuser import xFuserArgs
    from xfuser.model_executor.pipelines.pipeline_flux import xFuserFluxPipeline

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    plain = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, flux(1, 3).eval())
    degrees = {"pipefusion_parallel_degree": 2, "ulysses_degree": 1, "ring_degree": 1}
    config, _ = xFuserArgs("flux", num_pipeline_patch=PATCHES, **degrees, **SIZE, **attention).create_config()
    config.runtime_config.dtype = torch.float32
    pipeline = xFuserFluxPipeline(plain, config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline):
    prompt = {"prompt_embeds": torch.randn(1, 4, TEXT_WIDTH), "pooled_prompt_embeds": torch.randn(1, TEXT_WIDTH)}
    output = pipeline(**prompt, **SIZE, num_inference_steps=3, max_sequence_length=4, output_type="latent")
    return output and output.images


def pipefusion(pipeline, compile):
    from xfuser.core.cache_manager.cache_manager import get_cache_manager

    caches = list(get_cache_manager().cache.values())
    for cache in caches:
        cache.tensors[0] = None
    # As xDiT's --use_torch_compile does.
    with patch.object(pipeline.transformer, "forward", compile(pipeline.transformer.forward)):
        for _ in range(3):
            image = generate(pipeline)
            written = [cache.tensors[0].clone() for cache in caches if cache.tensors[0] is not None]
            assert len(written) >= 2
            yield image, written


if __name__ == "__main__":
    pipeline = build_pipeline()
    with patch.object(flash_attn_2_cuda, "fwd", wraps=flash_attn_2_cuda.fwd) as extension:
        generate(pipeline)
    assert extension.called, "xDiT does not use flash-attn"
    ranks.serve({"pipefusion": partial(pipefusion, pipeline)})
