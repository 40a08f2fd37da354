"""The usual fine-tuning formats: which one a row is in, and the prompts, answers or token ids that it holds."""
