"""The programs that are measured. Weights are random, so nothing is downloaded.

Each takes a scale: 1 is the size at which latency rules, and ``LARGE`` the one at which arithmetic does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks import layers
from benchmarks.coverage.cases import WORDS, Calling, padded_text, transformer

LARGE = 8
Program = tuple[nn.Module, dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[int], Program]
    is_broken: bool
    by_hand: Callable[[int], Program] | None = None
    """The same program with the cause removed."""


def _decoder(mixer: Callable[[], Any], depth: int = 12) -> Callable[[int], Program]:
    return lambda scale: (
        layers.Decoder(64 * scale, mixer(), depth).eval(),
        {"x": torch.randn(1, scale**2, 64 * scale)},
    )


def _language_model(name: str, head: str = "Model", train: bool = False, **options: Any) -> Callable[[int], Program]:
    def build(scale: int) -> Program:
        sizes = {"hidden_size": 64 * scale, "intermediate_size": 128 * scale, "num_attention_heads": 4}
        model = transformer(name + head, name, vocab_size=WORDS, **{"num_hidden_layers": 2, **sizes, **options})
        inputs = padded_text(1, 16 * scale, 3)
        return model.train(train), inputs | ({"labels": inputs["input_ids"]} if train else {})

    return build


def _decoding(scale: int) -> Program:
    def step(owner: Any, token: torch.Tensor, past: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        logits = owner.model(token, cache=DynamicCache(past)).logits[:, -1]
        token = logits.argmax(-1)
        return token if token.item() == WORDS else logits.log_softmax(-1)

    from transformers import DynamicCache

    model, prompt = _language_model("Llama", "ForCausalLM")(scale)
    with torch.no_grad():
        past = [(layer.keys, layer.values) for layer in model(prompt["input_ids"]).cache.layers]
    return Calling(step, model=model).eval(), {"token": prompt["input_ids"][:, :1], "past": past}


def _packed_weights(scale: int) -> Program:
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def linear() -> nn.Module:
        layer = GGUFLinear(width, width, compute_dtype=torch.float32)
        packed = gguf.quants.quantize(layer.weight.detach().numpy(), gguf.GGMLQuantizationType.Q8_0)
        layer.weight = GGUFParameter(torch.from_numpy(packed), quant_type=gguf.GGMLQuantizationType.Q8_0)
        return layer

    width = 64 * scale
    network = nn.Sequential(*[part for _ in range(4) for part in (linear(), nn.SiLU())])
    return network.eval(), {"input": torch.randn(scale**2, width)}


def _denoising(scale: int) -> Program:
    from diffusers import DDIMScheduler

    def step(owner: Any, sample: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        return owner.scheduler.step(owner.network(sample), timestep, sample).prev_sample

    scheduler, width = DDIMScheduler(), 16 * scale
    scheduler.set_timesteps(20)
    network = nn.Sequential(nn.Conv2d(4, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, 4, 3, padding=1))
    inputs = {"sample": torch.randn(1, 4, 16 * scale, 16 * scale), "timestep": scheduler.timesteps[3]}
    return Calling(step, scheduler=scheduler, network=network).eval(), inputs


def _graph_network(scale: int) -> Program:
    from torch_geometric.nn import GCN

    nodes = 32 * scale**2
    inputs = {"x": torch.randn(nodes, 16 * scale), "edge_index": torch.randint(nodes, (2, 4 * nodes))}
    return GCN(16 * scale, 16 * scale, 3).eval(), inputs


def _edges(scale: int) -> Program:
    from kornia.filters import Canny

    return Canny().eval(), {"input": torch.rand(1, 1, 32 * scale, 32 * scale)}


def _vision(scale: int) -> Program:
    sizes = {"hidden_size": 64 * scale, "intermediate_size": 128 * scale, "num_attention_heads": 4}
    model = transformer("ViTModel", "ViT", image_size=16 * scale, patch_size=8, num_hidden_layers=2, **sizes)
    return model, {"pixel_values": torch.randn(1, 3, 16 * scale, 16 * scale)}


_CLEAN = _decoder(lambda: layers.torch_soft_cap)
_EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}

WORKLOADS = {
    "foreign": Workload(
        "12 layers, a ctypes call in each",
        _decoder(layers.foreign_soft_cap),
        True,
        _decoder(layers.registered_soft_cap),
    ),
    "validation": Workload(
        "12 layers, an if-raise in each",
        _decoder(lambda: layers.validating_soft_cap),
        True,
        _decoder(lambda: layers.asserting_soft_cap),
    ),
    "logging": Workload("12 layers, a log call in each", _decoder(lambda: layers.logging_soft_cap), True, _CLEAN),
    "lock": Workload("12 layers, a lock in each", _decoder(lambda: layers.locking_soft_cap), True, _CLEAN),
    "longformer": Workload("transformers' Longformer", _language_model("Longformer", attention_window=8), True),
    "mixtral": Workload("transformers' Mixtral, looping over experts", _language_model("Mixtral", **_EXPERTS), True),
    "jetmoe": Workload(
        "transformers' JetMoE",
        _language_model("JetMoe", num_key_value_heads=2, kv_channels=16, num_local_experts=4),
        True,
    ),
    "dynamic_rope": Workload("transformers' Llama with dynamic RoPE", _language_model("Llama", **_ROPE), True),
    "mixtral_training": Workload(
        "A training step of that Mixtral", _language_model("Mixtral", "ForCausalLM", True, **_EXPERTS), True
    ),
    "decoding": Workload("One cached step of a Llama, with a test for the last token", _decoding, True),
    "denoising": Workload("A small network and diffusers' DDIM step", _denoising, True),
    "graph_network": Workload("PyG's GCN", _graph_network, True),
    "edges": Workload("kornia's Canny, which loops until it converges", _edges, True),
    "clean": Workload("12 layers in plain torch", _CLEAN, False),
    "llama": Workload("transformers' Llama", _language_model("Llama"), False),
    "gguf": Workload("diffusers' GGUF layers in Q8_0, which break on older torch only", _packed_weights, False),
    "bert": Workload("transformers' BERT", _language_model("Bert"), False),
    "vit": Workload("transformers' ViT", _vision, False),
    "llama_training": Workload("A training step of that Llama", _language_model("Llama", "ForCausalLM", True), False),
}

DEEP = Workload("transformers' Llama with 24 layers", _language_model("Llama", num_hidden_layers=24), False)
_GIGABYTE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
HEAVY = [
    Workload("A Llama of 1 GB", _language_model("Llama", **_GIGABYTE), False),
    Workload("A training step of that Llama", _language_model("Llama", "ForCausalLM", True, **_GIGABYTE), False),
]
