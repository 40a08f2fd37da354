"""All that knows transformers' Trainer."""
