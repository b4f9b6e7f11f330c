"""Fine-tune SmolLM2 with TRL, LoRA and packing, with sharded parameters and ring attention.

torchrun --nproc-per-node 4 examples/sft_lora.py --out adapter
python examples/sft_lora.py --out adapter --ask "What is the cp axis for?"

The first command trains and saves an adapter. The second opens it in one process, with peft alone.
"""

import argparse
import os
from pathlib import Path

import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import meshwright as mw
from meshwright.integrations.transformers import on_mesh

AXES = {"dp": "the batch", "fsdp": "the batch and the parameters", "tp": "the layers", "cp": "the sequence"}
QUESTIONS = "What is the {} axis for?", "What does {} split?", "Explain the {} axis.", "Why would I add {} to a mesh?"


def lessons():
    """Return a few conversations to learn by heart, for a run without --data."""
    pairs = [(text.format(axis), f"{axis} splits {what}.") for axis, what in AXES.items() for text in QUESTIONS]
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    return Dataset.from_dict({"prompt": [row[:1] for row in rows], "completion": [row[1:] for row in rows]})


def train(args, mesh):
    config = SFTConfig(
        args.out,
        packing=True,
        max_length=args.seq_len,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        logging_steps=1,
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    # For one process, this would be SFTTrainer(...).
    trainer = on_mesh(SFTTrainer, mesh)(
        model=args.model,
        args=config,
        train_dataset=Dataset.from_json(args.data) if args.data else lessons(),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


def answer(folder, question):
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description="Train a LoRA adapter under torchrun, or ask it a question.")
    parser.add_argument("--out", default="adapter", help="the adapter's folder (default: adapter)")
    parser.add_argument("--ask", metavar="QUESTION", help="do not train, but let the saved adapter answer this")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", help="a JSON Lines file in one of TRL's formats (default: a few built-in lines)")
    parser.add_argument("--cp", type=int, help="ranks that share a sequence (default: 2 if that divides the ranks)")
    parser.add_argument("--batch-size", type=int, default=1, help="the rows of one data share")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args()
    if args.ask is not None:
        if not Path(args.out, "adapter_config.json").is_file():
            parser.error(f"{args.out} holds no adapter; train one first, under torchrun and without --ask")
        print(answer(args.out, args.ask))
        return
    for name, least in {"cp": 1, "batch_size": 1, "seq_len": 2, "steps": 1}.items():
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if args.data and not Path(args.data).is_file():
        parser.error(f"--data {args.data} is no file")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 4 examples/sft_lora.py")
    ranks = mw.world_size()
    cp = args.cp or (1 if ranks % 2 else 2)
    if ranks % cp:
        parser.error(f"--cp {cp} does not divide the {ranks} ranks")
    train(args, mw.Mesh({"fsdp": ranks // cp, "cp": cp}))


if __name__ == "__main__":
    main()
