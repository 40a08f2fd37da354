"""The same fine-tuning run unpacked, packed in isolation and packed naively."""
