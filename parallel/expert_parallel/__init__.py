"""Expert parallelism: each rank holds some experts, and tokens travel to them."""
