"""DistTensor, a torch.Tensor whose local shards live on the ranks of a mesh, and the operators on it.

Each module imports only those before it: strides, spec, aliasing, dist_tensor (the class and its data), redistribute,
convert, dispatch/ (how an operator runs), rules/ (what is known of each operator), interop/. Last comes `install`,
which gives the class its behaviour.
"""

import meshwright.tensor.install  # noqa: F401
