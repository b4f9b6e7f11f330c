"""Support for models that have adapters from peft, such as LoRA."""
