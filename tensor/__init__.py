"""DistTensor: a torch.Tensor whose pieces live on a mesh, and the operators on it."""

# The class comes first: it imports the modules that implement it, and they import it back.
import meshwright.tensor.dist_tensor
import meshwright.tensor.rules  # noqa: F401
