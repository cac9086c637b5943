"""Converts between text and tokens, with the same results as `transformers` but without importing it.

- `tokenizer.py` has `Tokenizer`, which wraps the `tokenizers` library. `tokenizer_config.py` applies the model's other
  tokenizer files to it, and `pieces.py` bounds the memory that a long text takes.
- `chat_template.py` renders a conversation as a prompt, in the Jinja environment of `template_sandbox.py`.
- `prompt_encoder.py` tokenizes a request's prompt, and refuses early one that is far too long for the model.
- `detokenizer.py` turns an answer's tokens into text as they are sampled, and watches for stop strings.
"""
