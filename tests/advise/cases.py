"""Each option that saves memory, on a job where it matters, with its predicted peak against that of real processes."""

import copy
import gc
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from meshwright.comm.hardware import PRESETS
from tests.accelerator import backend, device
from tests.parallel.measured import bytes_and_peak, stepper

AXES = "fsdp", "tp", "cp"
BOTH = "parameters", "activations"


def llama(width=64, layers=4, vocabulary=256):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=vocabulary, num_attention_heads=4, use_cache=False))


class NoAttention(torch.nn.Module):
    """`advise` assumes a fused attention kernel, whose memory the Python accelerator does not have."""

    def forward(self, hidden_states, **_):
        return hidden_states, None


def lora():
    import peft

    return peft.get_peft_model(llama(256, 2).bfloat16(), peft.LoraConfig(r=4, target_modules=["q_proj"]))


def wordy():
    return llama(32, 2, 6000)


def wide():
    return llama(256, 2)


ON_CPU = {
    "fused loss": (wordy, 256, {"fused_loss": True}),
    "selective": (llama, 128, {"recompute": "selective"}),
    "fused AdamW": (wide, 8, {"optimizer": "adamw_fused"}),
    "Muon": (wide, 8, {"optimizer": "muon"}),
    "Adafactor": (wide, 8, {"optimizer": "adafactor"}),
    "LoRA": (lora, 8, {"compute_dtype": torch.bfloat16}),
    "all": (wordy, 64, {"fused_loss": True, "recompute": "selective", "offload": BOTH, "optimizer": "muon"}),
} | ({"8-bit AdamW": (wide, 8, {"optimizer": "adamw_8bit"})} if find_spec("torchao") else {})

ON_DEVICE = {
    "nothing offloaded": (llama, 128, {}),
    "offloaded parameters": (lambda: llama(128), 8, {"offload": "parameters"}),
    "offloaded activations": (llama, 128, {"offload": "activations"}),
    "both offloaded, selective": (llama, 128, {"offload": BOTH, "recompute": "selective"}),
    "both offloaded, fused loss": (wordy, 256, {"offload": BOTH, "fused_loss": True, "recompute": True}),
}


def jobs_for(cases, axes, profile):
    jobs = {}
    for name, (build, length, options) in cases.items():
        model, ids, meshes = build(), torch.randint(256, (2, length)), [mw.Mesh({axis: 2}) for axis in axes]
        batch = {"input_ids": ids, "labels": ids}
        for layer in model.model.layers if cases is ON_DEVICE else ():
            # The Python accelerator builds SiLU's backward from several operators, each with a result of its own.
            layer.self_attn, layer.mlp.act_fn = NoAttention(), torch.nn.GELU()
        for x in mw.advise(model, world_size=2, batch=batch, profile=profile, meshes=meshes, **options):
            jobs[f"{name}, {x.mesh.axes[0]}"] = model, x, batch
    return jobs


def cpu_profile(folder):
    (path := Path(folder, "cpu.json")).write_text(replace(PRESETS["h100"], accelerator=False).to_json())
    return path


def _on_cpu(jobs):
    if mw.rank() >= 2:
        return None
    return {
        name: x.peak_bytes / bytes_and_peak(copy.deepcopy(model), x, batch)[1] - 1
        for name, (model, x, batch) in jobs.items()
    }


def errors_on_cpu(folder, cases, axes, launch=lambda function, jobs: mw.launch(function, 2, jobs, timeout=900)):
    return launch(_on_cpu, jobs_for(cases, axes, cpu_profile(folder)))[0]


def _on_device(_, jobs):
    errors = {}
    for name, (model, x, batch) in jobs.items():
        gc.collect()
        batch = {key: ids.to(device.DEVICE) for key, ids in batch.items()}
        start = device.memory.live
        step, _ = stepper(copy.deepcopy(model), x, batch, device.DEVICE, foreach=True)
        device.memory.peak = device.memory.live
        step()
        errors[name] = x.peak_bytes / (device.memory.peak - start) - 1
        del step
    return errors


def errors_on_device(axes=("fsdp",)):
    """Each process has the accelerator that is written in Python, which counts its bytes."""
    return mw.launch(_on_device, 2, backend.Installed(2), jobs_for(ON_DEVICE, axes, "h100"), timeout=900)[0]
