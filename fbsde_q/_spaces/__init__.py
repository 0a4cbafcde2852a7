"""Function spaces, with encoders E_M that sample a function and decoders D_M that interpolate."""
