"""Encode documents with a small, randomly initialized Longformer.

Run it both ways:
    python examples/longformer.py           torch.compile cuts the model into many graphs
    torchweld run examples/longformer.py
"""

import argparse

import torch
from transformers import LongformerConfig, LongformerModel

parser = argparse.ArgumentParser(description="Encode documents with a small Longformer.")
parser.add_argument("--backend", default="inductor")
options = parser.parse_args()

torch.manual_seed(0)
config = LongformerConfig(
    vocab_size=1000,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=128,
    attention_window=16,
)
model = torch.compile(LongformerModel(config).eval(), backend=options.backend)

with torch.no_grad():
    for document in range(5):
        tokens = torch.randint(3, config.vocab_size, (1, 64))
        attends_globally = torch.zeros_like(tokens)
        attends_globally[:, 0] = 1
        embedding = model(input_ids=tokens, global_attention_mask=attends_globally).pooler_output
        print(f"document {document}: embedding of length {embedding.norm():.4f}")
