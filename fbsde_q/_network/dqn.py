import equinox as eqx


class DQN(eqx.Module):
    pass
