"""The store behind lmcache://, LMCache's ZeroMQ protocol."""
