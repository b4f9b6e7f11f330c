"""Fine-tune a causal language model with sharded parameters and ring attention.

torchrun --nproc-per-node 4 examples/finetune.py --text my_book.txt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model. Start it with torchrun.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a UTF-8 file (default: this script)")
    parser.add_argument("--cp", type=int, help="ranks that share a sequence (default: 2 if that divides the ranks)")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=127)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 4 examples/finetune.py")
    ranks = mw.world_size()
    cp = args.cp or (1 if ranks % 2 else 2)
    if ranks % cp:
        parser.error(f"--cp {cp} does not divide the {ranks} ranks")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"))["input_ids"], device=device)
    if len(tokens) < args.seq_len:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --seq-len {args.seq_len}")
    sequences = tokens.unfold(0, args.seq_len, args.seq_len)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    model = mw.parallelize(model, mw.Mesh({"fsdp": ranks // cp, "cp": cp}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step in range(args.steps):
        # Every rank passes the whole batch.
        ids = sequences[(torch.arange(args.batch_size) + step * args.batch_size) % len(sequences)]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if mw.rank() == 0:
            print(f"step {step + 1}: loss {loss:.6f}", flush=True)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
