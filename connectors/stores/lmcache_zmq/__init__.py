"""The store behind lmcache://, the ZeroMQ protocol of `lmcache server`, 0.5.7 or later, in its engine-driven mode.

From the bottom up: `zmtp` frames messages, `wire` defines them, `rpc` makes single calls, `session` looks chunks up,
`client` keeps the registration and cleans up, and `store` builds gets and puts from those. The server has these traps:

- A client must register a model and its chunks' shape. Without that, lookups miss and stores get no reply. The server
  forgets a registration when it restarts or after a silence, so the client renews it.
- A request that makes the server raise gets no reply at all, so every wait has a timeout.
- A chunk can only be retrieved after a lookup, which opens a session and locks the chunk against eviction. Closing the
  connection frees neither, so the client must end each session itself, even after an error or a cancellation.
- The server names a chunk by hashing its tokens, and never overwrites one. `session` explains how we still store under
  our own keys, and replace a corrupt chunk.
- A store is answered with "true" even if nothing was kept. So the client confirms each put with a lookup.
- A chunk's name does not cover its dtype, so the client checks the dtype and shape of each tensor that it retrieves.
- Version 0.5.6 sends tensors as pickles, and loading one can run any code. The client refuses such a server.
"""
