"""Structured output: holds an answer to a JSON Schema, a regex, a list of choices or a grammar, and bans bad words.

Each of these works through a token mask, which has one bit for each token of the vocabulary. At every step, the sampler
may choose only among the tokens whose bit is set. The llguidance library computes a grammar's masks. Some short
grammars make it crash or run for seconds, so it runs in a sandbox of separate processes with time and memory limits.

When a request arrives (`Guides.prepare`, in `guides.py`):

1. `lark.py` checks the constraint's size, and translates it to Lark, which is llguidance's grammar syntax. A JSON
   Schema is first put into the keywords that llguidance has (`rewrites.py`), and tightened where llguidance would let
   invalid values through (`json_schema.py`).
2. `known_cheap.py` says whether the constraint is of a common kind that is always quick. That decides which of three
   mask queues (`mask_queue.py`) it starts in. Each queue feeds one worker process, so that a slow grammar does not
   hold up the quick ones.
3. The first mask is computed at once, so that a bad grammar is refused before the response starts.

Each of the request's answers then gets a `Guide` (`guide.py`), which is all that the engine sees. For every token:

1. The scheduler gives the last sampled token to `Guide.ask`, which queues a mask request and returns at once.
2. The queue's thread sends the request (`messages.py`) to its worker (`sandbox.py`, `sandbox_main.py`). There the
   answer's matcher (`matcher.py`) consumes the token and computes the next mask, while the model's forward pass runs.
3. After the forward pass, the sampler collects the mask from `Guide.allowed`. If it does not come within a few
   milliseconds, the other answers go on without this one, which is scheduled again once its mask is ready.

Speculation needs two more things from a grammar: a mask after each guess of a draft, and a forecast of the text that
the grammar is about to force. `scout.py` asks a fourth worker for both, where `lookahead.py` computes them.

`bad_words.py` needs no grammar. It computes its masks in the engine's own process, and combines them with a grammar's.
"""
