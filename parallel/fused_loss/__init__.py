"""`fused_loss=True`: a language model's head and cross entropy, computed together so that whole logits never exist."""
