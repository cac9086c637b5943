"""Many LoRA adapters over one model: read from PEFT's files, kept in slots, and mixed in one batch."""
