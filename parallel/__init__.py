"""One-line wrappers that spread a model's parameters and work over a mesh."""
