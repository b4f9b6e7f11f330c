import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.test_torchrun import EXAMPLE, torchrun, trained_in_one_process


@pytest.mark.slow
def test_the_example_resumes_on_other_ranks_and_exports(tiny_model_folder, tmp_path):
    options = [EXAMPLE, "--model", tiny_model_folder, "--seq-len=15", "--lr=0.01", "--checkpoint", tmp_path / "run"]
    output = torchrun(2, *options, "--steps=2", "--save-every=1")
    output += torchrun(1, *options, "--steps=3", "--resume", "--export", tmp_path / "tuned")
    model, tuned = map(AutoModelForCausalLM.from_pretrained, (tiny_model_folder, tmp_path / "tuned"))
    expected, ids = trained_in_one_process(model, AutoTokenizer.from_pretrained(tmp_path / "tuned"))
    found = [float(x) for x in re.findall(r"loss (\S+)", output)] + [tuned(input_ids=ids, labels=ids).loss.item()]
    torch.testing.assert_close(found, [*expected, model(input_ids=ids, labels=ids).loss.item()], rtol=1e-5, atol=0)
