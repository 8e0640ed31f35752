"""A compiled optimizer step under a schedule, and a gradient penalty through a compiled model."""

import torch
from both_ways import BACKEND, both_ways
from torch import nn

OPTIMIZERS = [
    (lambda weights: torch.optim.AdamW(weights, 0.01), 0.9),
    (lambda weights: torch.optim.Adam(weights, torch.tensor(0.01), foreach=False), 0.9),
    (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, foreach=True), 1.0),
]
KEPT = []
"""A step's variants go with its optimizer, and the report is written at exit."""


def train(make, decay, compiled):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    KEPT.append(optimizer)
    step = torch.compile(optimizer.step, backend=BACKEND) if compiled else optimizer.step
    critic = torch.compile(model, backend=BACKEND) if compiled else model
    for number in range(12):
        x = torch.randn(6, 4, requires_grad=True)
        loss = critic(x).square().mean()
        if number % 4 == 3:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        step()
        schedule.step()
        optimizer.zero_grad()
    return list(model.state_dict().values()), optimizer.state_dict()


both_ways(lambda compiled: [train(make, decay, compiled) for make, decay in OPTIMIZERS])
