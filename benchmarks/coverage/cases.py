"""Tiny, randomly initialized models from real libraries, each with calls of three sizes.

A case returns its program and its calls. It draws both from torch's stream, so a seed decides them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Calls = list[dict[str, Any]]
Case = Callable[[], tuple[nn.Module, Calls]]

CASES: dict[str, Case] = {}
LENGTHS = (10, 14, 19)
WORDS = 96
TEXT = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**TEXT, "intermediate_size": 48, "num_key_value_heads": 2}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
PAIR = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
PAIR |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "d_model": 32}


def case(make: Case) -> Case:
    CASES[make.__name__] = make
    return make


class Calling(nn.Module):
    """A few lines of a user's own round a library's parts."""

    def __init__(self, lines: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.lines = lines
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, **inputs: Any) -> Any:
        return self.lines(self, **inputs)


def padded_text(batch: int, length: int, padding: int) -> dict[str, torch.Tensor]:
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length - padding :] = 0
    return {"input_ids": torch.randint(5, WORDS - 8, (batch, length)), "attention_mask": mask}


def texts(**more: Callable[[int], torch.Tensor]) -> Calls:
    return [{**padded_text(2, n, i), **{k: make(n) for k, make in more.items()}} for i, n in enumerate(LENGTHS)]


def words(length: int) -> torch.Tensor:
    return torch.randint(5, WORDS - 8, (2, length))


def batches(name: str, *shape: int) -> Calls:
    return [{name: torch.randn(batch, *shape)} for batch in (2, 3, 5)]


def transformer(architecture: str, configuration: str, **options: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{configuration}Config")(**options)
    return getattr(transformers, architecture)(config).eval()


@case
def xlm() -> tuple[nn.Module, Calls]:
    return transformer("XLMModel", "XLM", vocab_size=WORDS, emb_dim=32, n_layers=2, n_heads=2), texts()


@case
def led() -> tuple[nn.Module, Calls]:
    model = transformer("LEDModel", "LED", vocab_size=WORDS, attention_window=4, **PAIR)
    return model, texts(decoder_input_ids=lambda n: words(n // 2))


@case
def fsmt_training() -> tuple[nn.Module, Calls]:
    sizes = {"src_vocab_size": WORDS, "tgt_vocab_size": WORDS, "langs": ["a", "b"]}
    return transformer("FSMTForConditionalGeneration", "FSMT", **sizes, **PAIR).train(), texts(labels=words)


@case
def funnel() -> tuple[nn.Module, Calls]:
    sizes = {"block_sizes": [1, 1], "num_decoder_layers": 1, "d_model": 32, "n_head": 2, "d_head": 16, "d_inner": 48}
    return transformer("FunnelModel", "Funnel", vocab_size=WORDS, **sizes), texts()


@case
def olmoe_training() -> tuple[nn.Module, Calls]:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager", "eos_token_id": 2}
    return transformer("OlmoeForCausalLM", "Olmoe", **DECODER, **experts).train(), texts(labels=words)


@case
def granite_moe() -> tuple[nn.Module, Calls]:
    experts = {"num_local_experts": 4, "experts_implementation": "eager"}
    return transformer("GraniteMoeForCausalLM", "GraniteMoe", **DECODER, **experts), texts()


@case
def qwen2_vl() -> tuple[nn.Module, Calls]:
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    model = transformer(
        "Qwen2VLModel",
        "Qwen2VL",
        text_config={**DECODER, "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision,
        image_token_id=WORDS - 1,
        vision_start_token_id=WORDS - 2,
    )
    calls = texts(pixel_values=lambda _: torch.randn(32, 12), image_grid_thw=lambda _: torch.tensor([[1, 4, 4]] * 2))
    for call in calls:
        call["input_ids"][:, 1], call["input_ids"][:, 2:6] = WORDS - 2, WORDS - 1
        call["mm_token_type_ids"] = (call["input_ids"] == WORDS - 1).int()
    return model, calls


@case
def vit_mae_training() -> tuple[nn.Module, Calls]:
    decoder = {f"decoder_{name}": size for name, size in VISION.items()}
    model = transformer("ViTMAEForPreTraining", "ViTMAE", image_size=16, patch_size=4, **VISION, **decoder)
    return model.train(), batches("pixel_values", 3, 16, 16)


@case
def superpoint() -> tuple[nn.Module, Calls]:
    sizes = {"encoder_hidden_sizes": [8, 8, 8, 16], "decoder_hidden_size": 16, "descriptor_decoder_dim": 16}
    model = transformer("SuperPointForKeypointDetection", "SuperPoint", max_keypoints=8, **sizes)
    return model, [{"pixel_values": torch.rand(2, 3, side, side)} for side in (48, 64, 80)]


@case
def informer_training() -> tuple[nn.Module, Calls]:
    series = {"prediction_length": 4, "context_length": 12, "lags_sequence": [1, 2], "num_time_features": 1}
    model = transformer("InformerForPrediction", "Informer", **series, **PAIR)
    return model.train(), [
        {
            "past_values": torch.randn(batch, 14),
            "past_time_features": torch.randn(batch, 14, 1),
            "past_observed_mask": torch.ones(batch, 14),
            "future_values": torch.randn(batch, 4),
            "future_time_features": torch.randn(batch, 4, 1),
        }
        for batch in (2, 3, 5)
    ]


@case
def dac_codec() -> tuple[nn.Module, Calls]:
    sizes = {"encoder_hidden_size": 4, "downsampling_ratios": [2, 2], "decoder_hidden_size": 16, "codebook_size": 16}
    model = transformer("DacModel", "Dac", n_codebooks=2, codebook_dim=4, **sizes)
    return model.train(), batches("input_values", 1, 64)


@case
def unipc_scheduler() -> tuple[nn.Module, Calls]:
    from diffusers import UniPCMultistepScheduler

    def denoise(owner: Any, sample: torch.Tensor) -> torch.Tensor:
        owner.scheduler.set_timesteps(3)
        for timestep in owner.scheduler.timesteps:
            sample = owner.scheduler.step(owner.network(sample), timestep, sample).prev_sample
        return sample

    parts = {"scheduler": UniPCMultistepScheduler(), "network": nn.Conv2d(4, 4, 3, padding=1)}
    return Calling(denoise, **parts).eval(), batches("sample", 4, 8, 8)


@case
def lumina2() -> tuple[nn.Module, Calls]:
    from diffusers import Lumina2Transformer2DModel

    sizes = {"sample_size": 8, "in_channels": 4, "hidden_size": 24, "num_layers": 1, "num_refiner_layers": 1}
    heads = {"num_attention_heads": 3, "num_kv_heads": 1, "axes_dim_rope": (4, 2, 2), "axes_lens": (64, 64, 64)}
    model = Lumina2Transformer2DModel(**sizes, **heads, multiple_of=2, cap_feat_dim=16)
    return model.eval(), [
        {
            "hidden_states": torch.randn(2, 4, 8, 8),
            "timestep": torch.rand(2),
            "encoder_hidden_states": torch.randn(2, length, 16),
            "encoder_attention_mask": padded_text(2, length, padding)["attention_mask"].bool(),
        }
        for padding, length in enumerate(LENGTHS)
    ]


@case
def spline_flow_training() -> tuple[nn.Module, Calls]:
    from nflows import distributions, flows, transforms

    spline = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform
    layers = [spline(4, 16, tails="linear", tail_bound=2.0) for _ in range(2)]
    flow = flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([4]))
    return Calling(lambda owner, x: -owner.flow.log_prob(x).mean(), flow=flow).train(), [
        {"x": torch.randn(rows, 4)} for rows in (16, 24, 40)
    ]


def graphs() -> Calls:
    return [{"x": torch.randn(n, 8), "edges": torch.randint(n, (2, 3 * n))} for n in (12, 18, 26)]


@case
def graph_attention_training() -> tuple[nn.Module, Calls]:
    from torch_geometric.nn import GAT

    return Calling(lambda owner, x, edges: owner.net(x, edges), net=GAT(8, 8, 2, heads=2)).train(), graphs()


@case
def top_k_pooling() -> tuple[nn.Module, Calls]:
    from torch_geometric.nn import GraphConv, TopKPooling, global_max_pool

    def classify(owner: Any, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        x, edges, _, batch, _, _ = owner.pool(owner.first(x, edges).relu(), edges)
        return global_max_pool(owner.second(x, edges), batch)

    return Calling(classify, first=GraphConv(8, 8), pool=TopKPooling(8), second=GraphConv(8, 8)).eval(), graphs()


@case
def residual_quantizer_training() -> tuple[nn.Module, Calls]:
    from vector_quantize_pytorch import ResidualVQ

    options = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1}
    model = ResidualVQ(dim=8, num_quantizers=2, codebook_size=8, **options)
    return model.train(), [{"x": torch.randn(2, 4 * length, 8, requires_grad=True)} for length in LENGTHS]


@case
def canny_edges() -> tuple[nn.Module, Calls]:
    from kornia.filters import Canny

    return Canny().eval(), [{"input": torch.rand(2, 1, side, side)} for side in (12, 16, 20)]


@case
def area_under_roc() -> tuple[nn.Module, Calls]:
    from torchmetrics.functional.classification import binary_auroc

    def measure(owner: Any, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return binary_auroc(owner.head(x).squeeze(1).sigmoid(), target)

    calls = [{"x": torch.randn(n, 8), "target": torch.arange(n) % 2} for n in LENGTHS]
    return Calling(measure, head=nn.Linear(8, 1)).eval(), calls


@case
def sliding_window() -> tuple[nn.Module, Calls]:
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    def segment(owner: Any, image: torch.Tensor) -> torch.Tensor:
        return sliding_window_inference(image, (16, 16), 4, owner.net, mode="gaussian")

    calls = [{"image": torch.randn(1, 1, side, 24)} for side in (20, 24, 28)]
    return Calling(segment, net=UNet(2, 1, 2, (4, 8), (2,))).eval(), calls
