"""Serves many LoRA adapters over one model. They are read from PEFT's files, kept in slots, and mixed in a batch."""
