"""Fine-tune a causal language model with sharded parameters and ring attention.

torchrun --nproc-per-node 4 examples/finetune.py --text my_book.txt --checkpoint run --export tuned

Run it again with --resume and more --steps to go on, on any number of ranks. For several hosts, see docs/hosts.md.
"""

import argparse
import contextlib
import json
import os
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import meshwright as mw


def text_in(name):
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with a newline for every kind of line end."""
    try:
        data = Path(name).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{name} is not {error.encoding.upper()} text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model. Start it with torchrun.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=text_in, default=__file__, help="a text file (default: this script)")
    parser.add_argument("--cp", type=int, help="ranks that share a sequence (default: 2 if that divides the ranks)")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=127)
    parser.add_argument("--steps", type=int, default=3, help="the step to end at")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--checkpoint", type=Path, help="the folder to save the run in")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints (default: 100)")
    parser.add_argument("--resume", action="store_true", help="go on from --checkpoint")
    parser.add_argument("--export", type=Path, help="the folder to write the result to, for from_pretrained")
    args = parser.parse_args()
    if args.resume and not args.checkpoint:
        parser.error("--resume needs --checkpoint")
    if args.checkpoint and not args.resume and (args.checkpoint / "meshwright.json").exists():
        parser.error(f"{args.checkpoint} holds a run already; pass --resume, or choose another folder")
    for name, least in {"cp": 1, "batch_size": 1, "seq_len": 2, "steps": 1, "save_every": 1}.items():
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 4 examples/finetune.py")
    ranks = mw.world_size()
    cp = args.cp or (1 if ranks % 2 else 2)
    if ranks % cp:
        parser.error(f"--cp {cp} does not divide the {ranks} ranks")

    # Meshwright starts the process group at first use, so MESHWRIGHT_TIMEOUT bounds every wait, the first one too.
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text)["input_ids"], device=device)
    if len(tokens) < args.seq_len:
        parser.error(f"--text has {len(tokens)} tokens, fewer than --seq-len {args.seq_len}")
    sequences = tokens.unfold(0, args.seq_len, args.seq_len)

    # The model is built without memory, and each rank then reads only its own share of the weights.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    with contextlib.suppress(OSError):  # Not every model has one.
        model.generation_config = GenerationConfig.from_pretrained(args.model)
    model = mw.parallelize(model.train(), mw.Mesh({"fsdp": ranks // cp, "cp": cp}), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    start, saving = 0, None
    if args.resume:
        start = mw.load(args.checkpoint, model, optimizer)["step"]
    else:
        mw.load(args.model, model)

    for step in range(start, args.steps):
        # Every rank passes the whole batch.
        ids = sequences[(torch.arange(args.batch_size) + step * args.batch_size) % len(sequences)]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if mw.rank() == 0:
            print(f"step {step + 1}: loss {loss:.6f}", flush=True)
        if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            saving = mw.save(args.checkpoint, model, optimizer, extra={"step": step + 1}, background=True)

    if saving:
        saving.wait()
    if args.export:
        mw.export(args.export, model)
        if mw.rank() == 0:
            tokenizer.save_pretrained(args.export)


if __name__ == "__main__":
    main()
