"""The store behind lm://, the plain TCP protocol of LMCache's server up to version 0.5.6.

A request is a fixed-size header, and a PUT's header is followed by the value. The server has these traps:

- It never answers a PUT. So the client follows each with an EXIST on the same connection, whose reply shows that the
  PUT has been processed.
- If a connection is closed normally in the middle of a PUT, the server "poisons" the key, even one that it already had.
  EXIST then says that the key is there, but a GET sends a header and hangs up. Only a complete PUT repairs it. A TCP
  reset leaves the key alone, so the client arranges for any close during a PUT to be a reset. It takes a key that
  another client has poisoned for a miss.
- It closes the connection without a reply on any header that it can't parse, such as one whose key is not in LMCache's
  form. So our keys imitate that form.
- It leaves Nagle's algorithm on, which would delay a batch of small replies by 40 ms. The connection avoids that by
  acknowledging at once.
- It has no checksum, and never evicts or deletes. A chunk's trailer and the tier's write budget make up for those.
"""
