"""What containing a compiler fault costs, and whether healthy models raise false alarms.

python -m benchmarks.contain cost [--layers 24] [--only REGEX]
python -m benchmarks.contain alarms [--only REGEX]

Every compile of ``cost`` runs in its own process with an empty cache, after Inductor has warmed up.
Its time is processor time, the C++ compiler's included, which other work on the machine disturbs less.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import torchweld

WIDTH, HEADS = 64, 4
FAULT_CAUSES = ("backend-crash", "wrong-result", "dynamic-shape-failure")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.before_mlp(x)).chunk(2, -1)
        mixed = F.silu(gate) * value
        return x + self.down(mixed)


class Stack(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for number, block in enumerate(self.blocks):
            x = block(x)
            if number == 2 * len(self.blocks) // 3:
                x = x.asinh()
        return x


def faults(layers: int) -> dict[str, Callable[[torch.fx.Node], bool]]:
    """Where the planted backend goes wrong. The last hides among like layers, so no shortcut finds it."""
    return {
        "one line of the model": lambda node: node.target == "asinh",
        "one line of every layer": lambda node: node.target is F.silu,
        "one node of one layer": lambda node: node.name == f"mixed_{2 * layers // 3}",
    }


def inductor_with(fault: Callable[[torch.fx.Node], bool]) -> Callable[..., Any]:
    def planted(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        for node in list(filter(fault, graph.graph.nodes)):
            with graph.graph.inserting_after(node):
                wrong = graph.graph.call_function(torch.mul, (node, 1.5))
            node.replace_all_uses_with(wrong, delete_user_cb=lambda user, wrong=wrong: user is not wrong)
        graph.recompile()
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    return planted


def processor_seconds() -> float:
    return sum(os.times()[:4])


def first_call(layers: int, fault: str) -> None:
    torch.compile(torch.sin)(torch.ones(3))
    torch.manual_seed(0)
    model, x = Stack(layers).eval(), torch.randn(2, 32, WIDTH)
    compiled = torchweld.compile(model, backend=inductor_with(faults(layers)[fault])) if fault else torch.compile(model)
    with torch.no_grad():
        start = processor_seconds()
        compiled(x)
        seconds = processor_seconds() - start
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    findings = torchweld.report(compiled).to_dict()["findings"] if fault else []
    print(seconds, "; ".join(finding["action"] for finding in findings))


def cost(layers: int, only: str) -> int:
    def measure(fault: str) -> tuple[float, str]:
        command = [sys.executable, "-m", "benchmarks.contain", "first-call", f"--layers={layers}", f"--only={fault}"]
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds, _, action = output.splitlines()[-1].partition(" ")
        return float(seconds), action

    plain, _ = measure("")
    print(f"torch.compile of {layers} healthy layers: {plain:.1f} s", flush=True)
    for fault in filter(re.compile(only).search, faults(layers)):
        seconds, action = measure(fault)
        print(f"fault in {fault}: {seconds:.1f} s, {seconds / plain:.1f} times; {action}", flush=True)
    return 0


def healthy_models() -> Iterator[tuple[str, Callable[[], nn.Module], dict[str, torch.Tensor]]]:
    import transformers as hf

    def text() -> dict[str, torch.Tensor]:
        return {"input_ids": torch.randint(3, 96, (2, 12))}

    def image() -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(4, 3, 32, 32)}

    def of(name: str, **sizes: Any) -> Callable[[], nn.Module]:
        return lambda: hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **sizes))

    block = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    words = {"vocab_size": 96, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    yield "llama", of("llama", **block, **words), text()
    yield "gpt2", of("gpt2", n_embd=32, n_head=4, n_layer=1, **words), text()
    yield "bert", of("bert", **block, **words), text()
    yield "gemma2", of("gemma2", **block, **words, head_dim=8, num_key_value_heads=2), text()
    yield "opt", of("opt", **block, **words, ffn_dim=64, word_embed_proj_dim=32), text()
    t5 = of("t5", d_model=32, d_ff=64, d_kv=8, num_heads=4, num_layers=1, **words)
    yield "t5", t5, {**text(), "decoder_input_ids": text()["input_ids"]}
    yield "vit", of("vit", **block, image_size=32, patch_size=8), image()
    yield "resnet", of("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), image()
    yield "convnext", of("convnext", num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]), image()
    yield "poolformer", of("poolformer", num_encoder_blocks=2, hidden_sizes=[16, 32], depths=[1, 1]), image()


def alarms(only: str) -> int:
    raised = runs = 0
    torch.manual_seed(0)
    for name, make, inputs in healthy_models():
        for training, autocast in ((False, False), (False, True), (True, False), (True, True)):
            label = f"{name} {'training' if training else 'inference'} {'bf16' if autocast else 'fp32'}"
            if not re.search(only, label):
                continue
            torch.manual_seed(0)
            compiled = torchweld.compile(make().train(training))
            for _ in range(3):
                with torch.set_grad_enabled(training), torch.autocast("cpu", enabled=autocast):
                    compiled(**inputs)
            report = torchweld.report(compiled).to_dict()
            found = [finding["message"] for finding in report["findings"] if finding["cause"] in FAULT_CAUSES]
            runs, raised = runs + 1, raised + bool(found)
            print(f"{label}: {'; '.join(found) or 'no alarm'}", flush=True)
    print(f"{raised} alarms in {runs} runs")
    return int(raised > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["cost", "alarms", "first-call"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--only", default="", help="regular expression on the names of faults or runs")
    options = parser.parse_args()
    if options.measure == "first-call":
        first_call(options.layers, options.only)
        return 0
    return cost(options.layers, options.only) if options.measure == "cost" else alarms(options.only)


if __name__ == "__main__":
    sys.exit(main())
