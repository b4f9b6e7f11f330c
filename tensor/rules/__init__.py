"""The operator rules, by family. Importing a module registers its rules."""

from meshwright.tensor.rules import (  # noqa: F401
    aligned_products,
    along,
    assignment,
    factories,
    foreach,
    indexing,
    joins,
    linear,
    losses,
    normalisation,
    optimizer_math,
    pointwise,
    products,
    random,
    raw_memory,
    reductions,
    statistics,
    storage,
    transformer_encoder,
    views,
)
