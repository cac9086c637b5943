"""The store behind lm://, LMCache's plain TCP protocol."""
