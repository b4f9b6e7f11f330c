"""`meshwright demo`: one training run on a mesh, beside the same run on one process."""
