"""Sample from a small, randomly initialized diffusion model, with the scheduler inside the compiled step.

Run it both ways:
    python examples/diffusion_sampler.py
    torchweld run examples/diffusion_sampler.py
"""

import argparse

import torch
from diffusers import DDIMScheduler, UNet2DModel

parser = argparse.ArgumentParser(description="Sample from a small diffusion model.")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--backend", default="inductor")
options = parser.parse_args()

torch.manual_seed(0)
denoiser = UNet2DModel(
    block_out_channels=(16,),
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
    layers_per_block=1,
    norm_num_groups=4,
).eval()
scheduler = DDIMScheduler()
scheduler.set_timesteps(options.steps)


@torch.compile(backend=options.backend)
def denoise(image: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
    noise = denoiser(image, timestep).sample
    return scheduler.step(noise, timestep, image).prev_sample


image = torch.randn(1, 3, 16, 16)
with torch.no_grad():
    for timestep in scheduler.timesteps:
        image = denoise(image, timestep)
print(f"image with mean {image.mean():.4f} and deviation {image.std():.4f}")
