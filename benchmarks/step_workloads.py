"""Training steps as people write them, each with its backward and its optimizer inside. Weights are random."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

Batch = tuple[torch.Tensor, ...]


class Training(NamedTuple):
    step: Callable[..., Any]
    """Takes a batch, and gives its loss."""
    batches: list[Batch]
    model: nn.Module


def _mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _classified(rows: list[int]) -> list[Batch]:
    return [(torch.randn(count, 32), torch.randint(10, (count,))) for count in rows]


def plain() -> Training:
    """A small MLP with clipping and Adam."""
    model = _mlp(32, 64, 64, 64, 10, activation=nn.GELU)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return Training(step, _classified([32] * 8), model)


def plain_by_hand() -> Training:
    """The same as one graph for ``torch.compile``, with no guard on hooks and no ``.grad``: the limit."""
    _, batches, model = plain()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    means, squares = ([torch.zeros_like(weight) for weight in weights.values()] for _ in range(2))
    count = torch.zeros((), dtype=torch.float64)

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        def loss_of(weights: dict[str, torch.Tensor]) -> torch.Tensor:
            return functional.cross_entropy(torch.func.functional_call(model, weights, x), labels)

        gradients, loss = torch.func.grad_and_value(loss_of)(weights)
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        scale = (1 / (norm + 1e-6)).clamp(max=1)
        count.add_(1)
        rate, correction = (1e-3 / (1 - 0.9**count)).float(), (1 - 0.999**count).sqrt().float()
        for weight, gradient, mean, square in zip(weights.values(), gradients.values(), means, squares, strict=True):
            mean.lerp_(gradient * scale, 0.1)
            square.lerp_((gradient * scale).square(), 0.001)
            weight.sub_(rate * mean / (square.sqrt() / correction + 1e-8))
        return loss

    return Training(step, batches, model)


def ppo() -> Training:
    """A clipped policy update, with a categorical policy and a value head."""
    model = nn.ModuleDict({"actor": _mlp(8, 64, 64, 4), "critic": _mlp(8, 64, 64, 1)})
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, eps=1e-5)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        seen, actions, old_log_probs, advantages, returns = batch
        policy = torch.distributions.Categorical(logits=model["actor"](seen))
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        value_loss = 0.5 * (model["critic"](seen).view(-1) - returns).square().mean()
        loss = policy_loss - 0.01 * policy.entropy().mean() + 0.5 * value_loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    def batch() -> Batch:
        return torch.randn(64, 8), torch.randint(4, (64,)), torch.rand(64) - 1.9, torch.randn(64), torch.randn(64)

    return Training(step, [batch() for _ in range(8)], model)


def gan(rows: tuple[int, ...] = (32,) * 8) -> Training:
    """Two optimizers, and a gradient penalty on the critic."""
    maker, critic = _mlp(8, 64, 64, 16, activation=nn.SiLU), _mlp(16, 64, 64, 1, activation=nn.SiLU)
    for_maker, for_critic = (torch.optim.Adam(net.parameters(), 1e-4, betas=(0.5, 0.9)) for net in (maker, critic))

    def step(real: torch.Tensor) -> torch.Tensor:
        fake = maker(torch.randn(len(real), 8))
        share = torch.rand(len(real), 1)
        between = (share * real + (1 - share) * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
        for_critic.zero_grad()
        critic_loss.backward()
        for_critic.step()
        for_maker.zero_grad()
        (-critic(fake).mean()).backward()
        for_maker.step()
        return critic_loss.detach()

    return Training(step, [(torch.randn(count, 16) + 1,) for count in rows], nn.ModuleList([maker, critic]))


def varying_gan() -> Training:
    """``gan`` with a batch whose size varies."""
    return gan((32, 17, 25, 40, 9, 28, 36, 12))


def physics() -> Training:
    """The residual of Burgers' equation, which takes second derivatives of the network."""
    model = _mlp(2, 32, 32, 32, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step(points: torch.Tensor, edge: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        points = points.clone().requires_grad_(True)
        u = model(points)
        (first,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        residual = first[:, 1] + u[:, 0] * first[:, 0] - 0.01 * second[:, 0]
        loss = residual.square().mean() + functional.mse_loss(model(edge), known)
        loss.backward()
        optimizer.step()
        return loss

    edges = [torch.rand(32, 2) * torch.tensor([1.0, 0.0]) for _ in range(8)]
    return Training(step, [(torch.rand(128, 2), edge, -(3 * edge[:, :1]).sin()) for edge in edges], model)


def transformer() -> Training:
    """Two encoder layers, with AdamW, clipping and a schedule that changes the rate and a beta."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(100, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 100))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=5000, pct_start=0.02)

    def step(tokens: torch.Tensor, labels: torch.Tensor) -> float:
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    return Training(step, [(torch.randint(100, (2, 16)), torch.randint(100, (2, 16))) for _ in range(8)], model)


def convolutional() -> Training:
    """Three blocks with BatchNorm, under SGD with momentum."""

    def block(given: int, made: int) -> list[nn.Module]:
        return [nn.Conv2d(given, made, 3, 2, 1, bias=False), nn.BatchNorm2d(made), nn.SiLU()]

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    model = nn.Sequential(*block(3, 8), *block(8, 16), *block(16, 16), *head)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return Training(step, [(torch.randn(4, 3, 16, 16), torch.randint(10, (4,))) for _ in range(8)], model)


def lora() -> Training:
    """PEFT's adapters on a Llama of two layers."""
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Training(step, [(torch.randint(128, (1, 16)),) for _ in range(8)], model)


SIX = (ppo, gan, physics, transformer, convolutional, lora)
WORKLOADS = {build.__name__: build for build in (*SIX, plain, varying_gan)}
