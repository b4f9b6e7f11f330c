"""The operator rules, by family. Importing a module registers its rules."""

from meshwright.tensor.rules import factories, foreach, layers, pointwise, reductions, views  # noqa: F401
