"""The SDE under a held action: its flows, by diffrax, and the quadrature of its noise."""
