"""The store behind lmcache://, the ZeroMQ protocol of `lmcache server`, 0.5.7 or later.

From the bottom up: `zmtp` frames messages, `wire` defines them, `rpc` makes single calls, and `session` looks chunks
up. A `transport` moves their bytes in one of the server's two modes, `engine_driven` or `lmcache_driven`. The second
needs a `staging` area, in `shared_memory` or shared by `cuda_ipc`. `registration` picks the transport, `client` runs
exchanges and ends the `open_sessions`, `store` builds gets and puts from those, and `opener` keeps what is costly to
set up. The server has these traps:

- A client must register a model and its chunks' shape. Without that, lookups miss and stores get no reply. The server
  forgets a registration when it restarts or after a silence, so the client renews it.
- A request that makes the server raise gets no reply at all, so every wait has a timeout.
- A chunk can only be retrieved after a lookup, which opens a session and locks the chunk against eviction. Closing the
  connection frees neither, so the client must end each session itself, even after an error or a cancellation.
- The server names a chunk by hashing its tokens, and never overwrites one. `session` explains how we still store under
  our own keys, and replace a corrupt chunk.
- A store is answered with "true" even if nothing was kept. So the client confirms each put with a lookup.
- A chunk's name does not cover its dtype. In the engine_driven mode the client checks the dtype and shape of each
  tensor that it retrieves. In the other it can't, so it uses that one only for objects that have a checksum.
- In the lmcache_driven mode it expects one copy at a time for each registration, and never unmaps our memory. `staging`
  and `shared_memory` explain what follows from those.
- Version 0.5.6 sends tensors as pickles, and loading one can run any code. The client refuses such a server.
"""
