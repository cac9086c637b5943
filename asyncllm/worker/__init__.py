"""All that touches tensors while the engine runs: the executor, the model runner and sampling."""
