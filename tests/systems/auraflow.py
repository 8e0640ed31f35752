"""A tiny AuraFlow in a GGUF file, laid out as the published ones are."""

import gguf
import numpy as np
from diffusers import AuraFlowTransformer2DModel

WIDTH = 256
"""One block of a K-quant."""

_CONFIG = {
    "sample_size": 8,
    "num_mmdit_layers": 1,
    "num_single_dit_layers": 1,
    "num_attention_heads": 2,
    "attention_head_dim": WIDTH // 2,
    "joint_attention_dim": WIDTH,
    "caption_projection_dim": WIDTH,
    "pos_embed_max_size": 16,
}
_PLAIN = {
    "register_tokens": (1, 8, WIDTH),
    "positional_encoding": (1, 16, WIDTH),
    "init_x_linear.weight": (WIDTH, 16),
    "init_x_linear.bias": (WIDTH,),
    "cond_seq_linear.weight": (WIDTH, WIDTH),
    "t_embedder.mlp.0.weight": (WIDTH, 256),
    "t_embedder.mlp.0.bias": (WIDTH,),
    "t_embedder.mlp.2.weight": (WIDTH, WIDTH),
    "t_embedder.mlp.2.bias": (WIDTH,),
    "modF.1.weight": (2 * WIDTH, WIDTH),
    "final_linear.weight": (16, WIDTH),
}
# Where a K-quant's block keeps its two float16 scales, and values that give weights of a usual size.
_SCALES = {"Q2_K": (slice(80, 84), (1e-3, 1.5e-3)), "Q4_K": (slice(0, 4), (6e-5, 4.5e-4))}


def write(folder, quantization):
    """Write the model's configuration and its weights. Returns the path of the weights."""
    AuraFlowTransformer2DModel(**_CONFIG).save_config(folder)
    kind, generator = gguf.GGMLQuantizationType[quantization], np.random.default_rng(7)
    path = folder / f"auraflow-{quantization}.gguf"
    writer = gguf.GGUFWriter(path, "aura")
    for name, shape in _PLAIN.items():
        writer.add_tensor(name, _weights(shape, generator))
    for name, shape in _packed_shapes():
        writer.add_tensor(f"{name}.weight", _packed(shape, kind, generator), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _packed_shapes():
    for layer, streams in {"double_layers.0": {"1": "C", "2": "X"}, "single_layers.0": {"1": ""}}.items():
        for number, letter in streams.items():
            yield f"{layer}.mod{letter or 'CX'}.1", (6 * WIDTH, WIDTH)
            yield from ((f"{layer}.attn.w{number}{part}", (WIDTH, WIDTH)) for part in "qkvo")
            yield from ((f"{layer}.mlp{letter}.c_fc{part}", (3 * WIDTH, WIDTH)) for part in "12")
            yield f"{layer}.mlp{letter}.c_proj", (WIDTH, 3 * WIDTH)


def _weights(shape, generator):
    return generator.normal(0, 0.03, shape).astype(np.float32)


def _packed(shape, kind, generator):
    if kind.name not in _SCALES:
        return gguf.quants.quantize(_weights(shape, generator), kind)
    # gguf cannot quantize to these, but any bytes with finite scales are a valid block.
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(shape[0], shape[1] // values, size), dtype=np.uint8)
    place, scales = _SCALES[kind.name]
    blocks[..., place] = np.array(scales, np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)
