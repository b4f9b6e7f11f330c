"""Every use of a private name of peft, each with its reason."""

ADD_TO_PARAMETER = "_activate_lora"
"""Inside this context, a layer of `target_parameters` has the adapted weight. Its forward has no other seam."""
