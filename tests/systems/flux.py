"""The smallest Flux, which two of the systems build on."""

import torch
from diffusers import FluxTransformer2DModel

CHANNELS, TEXT_WIDTH = 16, 32


def flux(double_blocks=1, single_blocks=1):
    return FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=double_blocks,
        num_single_layers=single_blocks,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
    )


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "hidden_states": (2, 6, CHANNELS),
        "encoder_hidden_states": (2, 4, TEXT_WIDTH),
        "pooled_projections": (2, TEXT_WIDTH),
        "timestep": (2,),
        "img_ids": (6, 3),
        "txt_ids": (4, 3),
    }
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
