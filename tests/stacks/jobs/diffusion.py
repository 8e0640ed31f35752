"""A diffusers pipeline whose LoRA and resolution change between requests."""

import torch
from both_ways import BACKEND, both_ways
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from peft import LoraConfig, get_peft_model_state_dict


def unet():
    return UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
        sample_size=8,
    )


def lora():
    donor = unet()
    donor.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    return {f"unet.{name}": weight * 3 for name, weight in get_peft_model_state_dict(donor).items()}


def work(compiled):
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    vae = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    pipe = StableDiffusionPipeline(vae, None, None, unet(), scheduler, None, None, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    prompts = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.randn(1, 3, 8)}
    first, second, images = lora(), lora(), []
    if compiled:
        pipe.unet = torch.compile(pipe.unet, backend=BACKEND)

    def request(height, width):
        images.append(pipe(**prompts, height=height, width=width, num_inference_steps=4, output_type="pt").images)

    request(8, 8)
    pipe.load_lora_weights(first, adapter_name="style")
    request(8, 8)
    pipe.load_lora_weights(second, adapter_name="style", hotswap=True)
    request(8, 8)
    request(16, 24)
    pipe.set_adapters("style", 0.5)
    request(24, 16)
    pipe.unload_lora_weights()
    request(8, 8)
    return images


both_ways(work)
