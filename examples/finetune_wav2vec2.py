"""Fine-tuning steps of a pretrained speech model, with time masking and the CTC loss. Downloads 380 MB.

Run it both ways:
    python examples/finetune_wav2vec2.py
    torchweld run examples/finetune_wav2vec2.py

The losses under torchweld are those of TORCHDYNAMO_DISABLE=1 python examples/finetune_wav2vec2.py.
"""

import argparse

import torch
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2ForCTC, set_seed

parser = argparse.ArgumentParser(description="Fine-tune wav2vec2 on noise for a few steps.")
parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--backend", default="inductor")
options = parser.parse_args()

set_seed(0)
tokenizer = Wav2Vec2CTCTokenizer.from_pretrained(options.model)
model = Wav2Vec2ForCTC.from_pretrained(options.model, layerdrop=0.0).train()
model.freeze_feature_encoder()
# The checkpoint has no embedding for masked frames.
torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)
optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)
model = torch.compile(model, backend=options.backend)

labels = tokenizer(["HELLO WORLD"], return_tensors="pt").input_ids
for step in range(options.steps):
    one_second = torch.randn(1, 16_000)
    loss = model(one_second, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}")
