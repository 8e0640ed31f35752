"""A Llama whose attention builds its block mask on first use, and compiles flex attention there."""

from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

WIDTH, HEADS, VOCABULARY = 32, 2, 50


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.attend = self.mask = self.length = None
        self.masks_built = 0

    def prepare(self, length, device):
        def causal(batch, head, query, key):
            return query >= key

        self.mask, self.length = create_block_mask(causal, None, None, length, length, device=device), length
        # Inductor has no backward for flex attention on a CPU.
        self.attend = torch.compile(flex_attention, backend="aot_eager")
        self.masks_built += 1

    def forward(self, x):
        batch, length, _ = x.shape
        if self.length != length:
            self.prepare(length, x.device)
        query, key, value = self.qkv(x).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(query, key, value, block_mask=self.mask).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.attention_norm, self.mlp_norm = Attention(), nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)


def llama(blocks, wrap):
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *(wrap(Block()) for _ in range(blocks)), nn.Linear(WIDTH, VOCABULARY)
    )


def _keep_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTING = {
    "none": lambda block: block,
    "full": checkpoint_wrapper,
    "selective": partial(checkpoint_wrapper, context_fn=partial(create_selective_checkpoint_contexts, _keep_products)),
}
