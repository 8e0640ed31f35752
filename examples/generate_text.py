"""Greedy generation with a small pretrained language model, compiled in place. Downloads 350 MB.

Run it both ways:
    python examples/generate_text.py
    torchweld run examples/generate_text.py --prompt "A graph break is"
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description="Continue a prompt with a small language model.")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--prompt", default="The best way to make a program faster is")
parser.add_argument("--tokens", type=int, default=24)
parser.add_argument("--backend", default="inductor")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model).eval()
model.compile(backend=options.backend)

prompt = tokenizer(options.prompt, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
