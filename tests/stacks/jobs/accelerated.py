"""A loop on accelerate, which compiles the model in prepare()."""

import os

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from both_ways import BACKEND, both_ways
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("the batch holds a NaN")
        return self.layers(x)


def work(compiled):
    AcceleratorState._reset_state()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dynamo_backend=BACKEND if compiled else "no")
    assert accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    model = Model()
    loader = DataLoader(TensorDataset(torch.randn(46, 4), torch.randn(46, 1)), batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader)
    results = []
    for _ in range(2):
        model.train()
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            results.append(loss.detach())
        model.eval()
        with torch.no_grad():
            results += [accelerator.gather_for_metrics(model(x)) for x, _ in loader]
        accelerator.save_state(f"state-{compiled}", safe_serialization=False)
        accelerator.wait_for_everyone()
        accelerator.load_state(f"state-{compiled}")
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    return results, list(plain.state_dict()), list(plain.state_dict().values())


both_ways(work)
