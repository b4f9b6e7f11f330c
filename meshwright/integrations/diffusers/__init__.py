"""Support for the models of diffusers."""
