"""Models, masks and weight files of Hugging Face's transformers. Importing this does not import transformers."""
