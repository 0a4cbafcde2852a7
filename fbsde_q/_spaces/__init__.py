"""Encoders E_M, which sample a function, and decoders D_M, which rebuild it."""
