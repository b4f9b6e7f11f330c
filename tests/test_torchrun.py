import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.py"


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "FallbackWarning" not in done.stderr
    return done.stdout


def test_the_example_gives_one_processs_losses(tiny_model_folder):
    output = torchrun(4, EXAMPLE, "--model", tiny_model_folder, "--seq-len=15", "--lr=0.01")
    model = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    tokens = AutoTokenizer.from_pretrained(tiny_model_folder)(EXAMPLE.read_text())["input_ids"]
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for ids in torch.tensor(tokens[: 3 * 2 * 15]).view(3, 2, 15):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    torch.testing.assert_close([float(x) for x in re.findall(r"loss (\S+)", output)], expected, rtol=1e-5, atol=0)


def test_the_library_starts_the_process_group_at_first_use(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, meshwright as mw\n"
        "rank, size = mw.rank(), mw.world_size()\n"
        "assert not torch.distributed.is_initialized()\n"
        "x = mw.from_local(torch.tensor([rank]), mw.Layout(mw.Mesh({'x': size}), 'x'))\n"
        "print(f'{rank}:{x.tolist()};', end='')\n"
    )
    assert sorted(torchrun(2, tmp_path / "script.py").split(";")) == ["", "0:[0, 1]", "1:[0, 1]"]
