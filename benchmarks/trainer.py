"""`on_mesh(Trainer)` against a hand-written loop under `fully_shard`, and against Trainer's own FSDP setting.

On the CPU that setting shards nothing and runs DistributedDataParallel, so it is not timed there.
"""

import tempfile

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

import meshwright as mw
from benchmarks.timing import race
from benchmarks.training_step import FSDP, MODEL, RANKS, TOKENS, smollm
from meshwright.integrations.transformers import on_mesh

STEPS = 3
ROWS = torch.randint(49152, (STEPS * RANKS, TOKENS), generator=torch.Generator().manual_seed(0))


def own_loop():
    """It does what a Trainer does by default: it clips, and steps the fused AdamW."""
    model = mw.fully_shard(smollm(), FSDP)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def run():
        for ids in ROWS[mw.rank() :: RANKS, None]:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return run


def trainer_of(cls, folder, **options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, use_cpu=True, per_device_train_batch_size=1, max_steps=STEPS, **quiet, **options)
    trainer = cls(smollm(), args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in ROWS])
    trainer.remove_callback(PrinterCallback)
    return trainer


def seconds(folder):
    return race([own_loop(), trainer_of(on_mesh(Trainer, FSDP), folder).train], repeats=5)


def with_its_own_fsdp(folder):
    """Return why Trainer's FSDP setting shards nothing, or None if it does shard."""
    try:
        trainer = trainer_of(Trainer, folder, fsdp=True)
        trainer.train()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    is_sharded = any(type(x) is not torch.nn.Parameter for x in trainer.model.parameters())
    return None if is_sharded else f"it falls back to {type(trainer.model_wrapped).__name__}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        loop, trainer = (time / STEPS for time in mw.launch(seconds, RANKS, folder)[0])
        print(f"A step of {MODEL} on {RANKS} x {TOKENS} tokens, as a mean of {STEPS} in one call of train()")
        print(f"  our own loop: {loop:.2f} s\n  on_mesh(Trainer): {trainer:.2f} s ({trainer / loop:.2f}x)", flush=True)
        print(f"  Trainer with fsdp=True: {mw.launch(with_its_own_fsdp, RANKS, folder)[0] or 'runs'}")
