"""Tiny models from real libraries, each of which plain ``torch.compile(fullgraph=True)`` rejects.

Usage: library_models.py (before | weld | after) NAME...
"""

import json
import sys

import diffusers
import torch
import transformers
from torch.utils._pytree import tree_leaves

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
DECODER = {
    **SIZES,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}


def text(length=12):
    return {"input_ids": torch.randint(6, 90, (2, length)), "attention_mask": torch.ones(2, length, dtype=torch.long)}


def longformer():
    def call():
        marked = torch.zeros(2, 21, dtype=torch.long)
        marked[:, :2] = 1
        return {**text(21), "global_attention_mask": marked}

    return transformers.LongformerModel(transformers.LongformerConfig(**SIZES, attention_window=8)), call


def bigbird():
    config = transformers.BigBirdConfig(**SIZES, block_size=4, num_random_blocks=1)
    return transformers.BigBirdModel(config), lambda: text(46)


def llama_with_dynamic_rope():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    config = transformers.LlamaConfig(**DECODER, max_position_embeddings=16, rope_parameters=rope)
    return transformers.LlamaForCausalLM(config), text


def mixtral():
    config = transformers.MixtralConfig(**DECODER, num_local_experts=3, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config), text


def speecht5():
    config = transformers.SpeechT5Config(
        **STACKS,
        vocab_size=100,
        hidden_size=32,
        num_mel_bins=8,
        speech_decoder_prenet_units=16,
        speech_decoder_prenet_dropout=0.0,
        speaker_embedding_dim=8,
        speech_decoder_postnet_layers=2,
        speech_decoder_postnet_units=16,
        use_cache=False,
    )
    speech = lambda: {"labels": torch.randn(2, 12, 8), "speaker_embeddings": torch.randn(2, 8)}  # noqa: E731
    return transformers.SpeechT5ForTextToSpeech(config), lambda: {**text(), **speech()}


def led():
    config = transformers.LEDConfig(**STACKS, vocab_size=100, d_model=32, attention_window=8, use_cache=False)
    return transformers.LEDModel(config), lambda: {**text(16), "decoder_input_ids": torch.randint(6, 90, (2, 5))}


def gpt2_classifier():
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, pad_token_id=0, use_cache=False)
    return transformers.GPT2ForSequenceClassification(config), lambda: {"inputs_embeds": torch.randn(2, 6, 32)}


class Sampler(torch.nn.Module):
    def __init__(self, scheduler):
        super().__init__()
        self.denoiser, self.scheduler = torch.nn.Conv2d(4, 4, 3, padding=1), scheduler
        scheduler.set_timesteps(50)

    def forward(self, sample, step):
        return self.scheduler.step(self.denoiser(sample), step, sample).prev_sample


def sampler(scheduler, steps):
    model, steps = Sampler(scheduler), iter(steps)
    return model, lambda: {"sample": torch.randn(1, 4, 8, 8), "step": torch.tensor(next(steps))}


def ddim():
    """Step 0 takes the other path of a conditional expression."""
    return sampler(diffusers.DDIMScheduler(), [980, 960, 0, 500])


def ddpm():
    return sampler(diffusers.DDPMScheduler(), [980, 960, 940, 500])


def results(name, count, **options):
    """The tensors of each call, with fresh inputs and the same weights every time."""
    torch.manual_seed(0)
    model, call = globals()[name]()
    calls = [call() for _ in range(count)]
    run = torch.compile(model.eval(), **options) if options else model.eval()
    with torch.no_grad():
        return [[leaf for leaf in tree_leaves(run(**inputs)) if torch.is_tensor(leaf)] for inputs in calls]


def before(name):
    torch.save(results(name, 4), f"{name}.pt")
    try:
        results(name, 1, fullgraph=True, backend="eager")
    except torch._dynamo.exc.TorchDynamoException:
        return "rejected"
    return "compiles"


def weld(name):
    return len(results(name, 3, fullgraph=True, backend="eager"))


def after(name):
    """The last call brings values that the patch has not seen."""
    unpatched = torch.load(f"{name}.pt")
    assert all(unpatched)
    torch.testing.assert_close(results(name, 4), unpatched, rtol=0, atol=0)
    torch.testing.assert_close(results(name, 4, fullgraph=True, backend="aot_eager"), unpatched)
    return "equals eager"


if __name__ == "__main__":
    stage, *names = sys.argv[1:]
    outcomes = {"libraries": [transformers.__file__, diffusers.__file__]}
    for name in names:
        try:
            outcomes[name] = {"before": before, "weld": weld, "after": after}[stage](name)
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))
