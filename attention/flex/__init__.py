"""torch's `flex_attention` on DistTensors. Each rank runs torch's own function on its part of the queries."""

# That imports `functions`, which must not find the other files half imported.
import torch.nn.attention.flex_attention  # noqa: F401
