"""transformers' Trainer with LoRA, accumulation, checkpointing and evaluation, saved and then resumed."""

import sys

import torch
from both_ways import BACKEND, both_ways
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def build(compiled, folder):
    torch.manual_seed(0)
    rows = [{"input_ids": torch.randint(1, 64, (6 + number % 5,))} for number in range(32)]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes)), lora)
    arguments = TrainingArguments(
        folder,
        **({"torch_compile": True, "torch_compile_backend": BACKEND} if compiled else {}),
        use_cpu=True,
        bf16="bf16" in sys.argv,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=0.5,
        max_steps=8,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=4,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    return Trainer(model, arguments, collate, train_dataset=rows, eval_dataset=rows[:6])


def work(compiled):
    results = []
    for folder, start in ((f"whole-{compiled}", None), (f"resumed-{compiled}", f"whole-{compiled}/checkpoint-4")):
        trainer = build(compiled, folder)
        trainer.train(resume_from_checkpoint=start)
        history = trainer.state.log_history
        results.append([row[key] for row in history for key in ("loss", "grad_norm", "eval_loss") if key in row])
        saved = load_file(f"{folder}/checkpoint-8/adapter_model.safetensors")
        results.append(dict(sorted(saved.items())))
    return results


both_ways(work)
