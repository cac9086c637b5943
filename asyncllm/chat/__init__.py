"""From a conversation to a prompt that has every part of it, whatever the model's chat template leaves out."""
