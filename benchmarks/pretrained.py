"""Pretrained models after ``torchweld tune --fixed-weights``: python -m benchmarks.pretrained [NAME]...

Each is downloaded once, and timed on one request against ``torch.compile``. The encoder is also run by ONNX Runtime.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSpeechSeq2Seq

import torchweld
from benchmarks.measuring import speed
from benchmarks.table import machine
from torchweld.tune.tuner import Tuner
from torchweld.wrappers import program_of

Request = tuple[torch.nn.Module, dict[str, Any]]
ROUNDS = 30
TUNING_ROUNDS = 15


def encoder() -> Request:
    """all-MiniLM-L6-v2 on one sentence of 32 tokens."""
    tokens = torch.randint(1000, 20000, (1, 32))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "token_type_ids": tokens * 0}
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), inputs


def decoder() -> Request:
    """distilgpt2 on a prompt of 32 tokens."""
    inputs = {"input_ids": torch.randint(20000, (1, 32)), "use_cache": False}
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), inputs


def whisper() -> Request:
    """whisper-tiny on 30 seconds of sound and 16 tokens."""
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(20000, (1, 16))}
    return AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"), {**inputs, "use_cache": False}


MODELS = {build.__name__: build for build in (encoder, decoder, whisper)}


def _tuned(model: torch.nn.Module, inputs: dict[str, Any], plan: Path) -> tuple[Callable[..., Any], tuple[str, ...]]:
    recorded = torchweld.compile(model, plan=plan)
    tuner = Tuner(program_of(recorded))
    recorded(**inputs)
    kept = [row.choices for row in tuner.tune(tuner.applicable(True), TUNING_ROUNDS) if row.verdict == "kept"]
    torchweld.freeze(recorded)
    return torchweld.compile(model, plan=plan), kept[-1] if kept else ()


def _onnx_runtime() -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    return lambda **inputs: session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})


@torch.no_grad()
def measure(name: str, folder: Path) -> float:
    """Prints a row, and gives the speed over ``torch.compile``."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    tuned, choices = _tuned(model.eval(), inputs, folder / f"{name}.toml")
    contenders = {"eager": model, "torch.compile": torch.compile(model), "torchweld": tuned}
    if name == "encoder":
        contenders["ONNX Runtime"] = _onnx_runtime()
    want = model(**inputs)[0]
    for contender in contenders.values():
        for _ in range(4):
            torch.testing.assert_close(torch.as_tensor(contender(**inputs)[0]), want, rtol=1e-3, atol=1e-3)
    order, seconds = random.Random(0), {tool: list[float]() for tool in contenders}
    for _ in range(ROUNDS):
        for tool in order.sample(list(contenders), len(contenders)):
            start = time.process_time()
            contenders[tool](**inputs)
            seconds[tool].append(time.process_time() - start)
    speeds = {tool: speed(times, seconds["torch.compile"]) for tool, times in seconds.items()}
    row = f"`{name}`", ", ".join(choices), speeds["torchweld"], speeds["eager"], speeds.get("ONNX Runtime", "")
    print("|", " | ".join(map(str, row)), "|", flush=True)
    return speeds["torchweld"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}; default all")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    print(f"{machine()}. Speeds are over torch.compile's.")
    print("| Model | Choices kept | torchweld | Eager | ONNX Runtime |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        speeds = [measure(name, Path(folder)) for name in names]
    print(f"Geometric mean: {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
