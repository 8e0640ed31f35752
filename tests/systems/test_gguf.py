"""diffusers: AuraFlow with GGUF weights, compiled inside its pipeline."""

import pytest
import torch
from systems.contest import BACKEND, TORCH, contest, in_eager

import torchweld

pytest.importorskip("gguf", reason="needs gguf; `make systems` installs it")
diffusers = pytest.importorskip("diffusers", reason="needs diffusers; `make systems` installs it")

from systems import auraflow  # noqa: E402


def generating(folder, quantization, **options):
    path = auraflow.write(folder, quantization)

    def program(compile):
        transformer = diffusers.AuraFlowTransformer2DModel.from_single_file(
            str(path),
            config=str(folder),
            quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
        )
        vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1)
        pipeline = diffusers.AuraFlowPipeline(None, None, vae, transformer, diffusers.FlowMatchEulerDiscreteScheduler())
        pipeline.set_progress_bar_config(disable=True)
        loaded = _packed_weights(transformer)
        pipeline.transformer = compile(transformer, fullgraph=True, **options)
        for _ in range(2):
            prompt = {"prompt_embeds": torch.randn(1, 4, auraflow.WIDTH), "prompt_attention_mask": torch.ones(1, 4)}
            settings = {"height": 8, "width": 8, "guidance_scale": 1.0, "num_inference_steps": 2}
            yield pipeline(**prompt, **settings, output_type="latent").images
        assert len(loaded) == 24
        assert _packed_weights(pipeline.transformer) == loaded

    return program


def _packed_weights(model):
    return [(type(p), p.quant_type, p.data_ptr()) for p in model.parameters() if p.dtype == torch.uint8]


def test_torch_compile_fails(tmp_path):
    program = generating(tmp_path, "Q2_K")
    outcome = contest(torch.compile, program, in_eager(program), backend="aot_eager")
    if TORCH <= (2, 6):
        assert "SetVariable() __setitem__" in outcome.error
    else:
        assert "KeyError" in outcome.error


@pytest.mark.parametrize("quantization", ["Q2_K", "Q4_K", "Q8_0"])
def test_one_graph_equals_eager(tmp_path, quantization):
    program = generating(tmp_path, quantization)
    outcome = contest(torchweld.compile, program, in_eager(program))
    outcome.assert_equals_eager()
    assert (outcome.graphs, outcome.graphs_in_last_step) == (1, 2)
    assert "unwrap" in outcome.repairs


@pytest.mark.skipif(BACKEND != "inductor", reason="slow; `make systems` runs it")
def test_max_autotune(tmp_path):
    program = generating(tmp_path, "Q2_K", backend="inductor", mode="max-autotune")
    outcome = contest(torchweld.compile, program, in_eager(program))
    outcome.assert_equals_eager()
    assert [(report["graphs_per_call"], report["variants"]) for report in outcome.reports] == [(1, 1)]
