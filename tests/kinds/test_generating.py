"""What generate() calls round the module's own call is compiled too, and no module is changed."""

import copy
import inspect
import weakref

import pytest
import torch
from harness import Counting, compiled_answers, notes_of
from torch import nn

import torchweld


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(3, 3), 1.0

    def forward(self, x):
        return self.inner(x).tanh() * self.gain


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), nn.Linear(3, 3)

    def forward(self, state):
        return self.decoder(state).sin()

    def generate(self, x, steps=2):
        assert self.encoder is self.encoder and isinstance(self.encoder, Encoder)
        assert self.encoder in weakref.WeakSet([self.encoder])
        self.latest = self.encoder
        state = self.encoder(x)
        for _ in range(steps):
            state = self(state)
        return state


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Speaker()

    def generate(self, *args):
        return self.base.generate(*args)


class Forwarding(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Speaker()

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "base" else getattr(self.base, name)


def warm(kind, **options):
    model, backend = kind(), Counting()
    compiled = torchweld.compile(model, backend=backend, **options)
    for _ in range(4):
        compiled.generate(torch.randn(2, 3))
    return model, compiled, backend


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", [Speaker, Adapted, Forwarding])
def test_every_part_is_compiled_and_follows_changes(kind):
    model, compiled, backend = warm(kind)
    runs, x = backend.runs, torch.randn(2, 3)
    torch.testing.assert_close(compiled.generate(x), model.generate(x))
    assert backend.runs - runs == 3
    assert compiled_answers(compiled) and "generate() calls Encoder directly" in notes_of(compiled)
    encoder = getattr(model, "base", model).encoder
    encoder.gain = 2.0
    encoder.register_forward_hook(lambda module, given, result: result + 1)
    for _ in range(3):
        torch.testing.assert_close(compiled.generate(x), model.generate(x))


def test_the_original_stays_as_it_was():
    model, compiled, backend = warm(Speaker)
    assert type(model.latest) is Encoder and compiled.encoder is model.encoder
    runs = backend.runs
    copy.deepcopy(model).generate(torch.randn(2, 3))
    model.generate(torch.randn(2, 3))
    assert backend.runs == runs
    assert inspect.signature(compiled.generate) == inspect.signature(model.generate)
    assert not hasattr(torchweld.compile(Encoder()), "generate")


def test_freeze_holds_for_the_parts():
    _, compiled, backend = warm(Speaker)
    torchweld.freeze(compiled)
    before = backend.compiled
    for _ in range(3):
        compiled.generate(torch.randn(4, 2, 3))
    assert backend.compiled == before


def test_generate_on_the_instance_comes_first():
    model, compiled, _ = warm(Speaker)
    model.generate = lambda x: "replaced"
    assert compiled.generate(None) == "replaced"


class Patching(Speaker):
    def forward(self, state):
        return self.encoder(state).sin()

    def generate(self, x):
        plain = self.encoder.forward
        self.encoder.forward = lambda given: plain(given) * 2
        try:
            return super().generate(x)
        finally:
            del self.encoder.forward


def test_forward_that_generate_replaces_on_a_part_holds_for_the_whole():
    model, x = Patching(), torch.randn(2, 3)
    compiled = torchweld.compile(model, backend="eager")
    for _ in range(3):
        torch.testing.assert_close(compiled.generate(x), model.generate(x))
    assert compiled_answers(compiled) and "forward" not in vars(model.encoder)


def test_model_with_adapters():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, eos_token_id=None, pad_token_id=0, **sizes)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters).eval()
    compiled = torchweld.compile(model, backend="eager")
    for _ in range(2):
        prompt = torch.randint(3, 32, (2, 4))
        assert torch.equal(compiled.generate(prompt, max_new_tokens=5), model.generate(prompt, max_new_tokens=5))
    assert compiled_answers(compiled) >= 5
