import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_llama(**options):
    """SmolLM2's shape in small: tied embeddings, 9 query and 3 KV heads, and sizes that no mesh divides."""
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **(sizes | heads | options))
    return transformers.LlamaForCausalLM(config)


def whole(x):
    return None if x is None else (x.full() if hasattr(x, "full") else x.clone()).detach()


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters()}


def train(model, steps=3, lr=1e-3, **batch):
    """Each step's loss, and the first step's gradients."""
    optimizer, losses, first = torch.optim.AdamW(model.parameters(), lr=lr), [], None
    for _ in range(steps):
        loss = model(**batch)["loss"]
        loss.backward()
        first = first or gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, first


def assert_same_training(found, expected):
    """Within 1e-4 relative: each loss, and each gradient both in norm and at its worst element."""
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=0)
    assert found[1].keys() == expected[1].keys()
    for name, grad in expected[1].items():
        if grad is None:
            assert found[1][name] is None, name
            continue
        error = found[1][name] - grad
        assert error.norm() <= 1e-4 * grad.norm(), name
        assert error.abs().max() <= 1e-4 * grad.abs().max(), name
