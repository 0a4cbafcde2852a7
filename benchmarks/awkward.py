"""Problems of continuous control with awkward features, and their closed forms.

Each function returns a `Problem` and its exact V(t, *states).
"""

import math

import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import fbsde_q as fq

from . import textbook
from .textbook import perpetual

PROBLEMS = {}
# eps over the largest |V| in the box, by the number of states.
RELATIVE_EPS = {1: 1e-4, 2: 1e-3, 3: 1e-2}
UNIT, POSITIVE = fq.Box([-1], [1]), fq.Box([0], [math.inf])


def listed(build):
    PROBLEMS[build.__name__] = build
    return build


def named(name):
    """A problem, its eps, and the true error of a solution."""
    return textbook.measured(*PROBLEMS[name](), RELATIVE_EPS)


def plain(**given):
    return fq.Problem(**{"states": UNIT, "diffusion": 0.2, "horizon": 1, "delta": None} | given)


@listed
def brief_offer(date=0.39):
    """Stopping pays only around a date that no halving of T meets."""

    def offer(t, xp=np):
        return xp.exp(-(((t - date) / 0.03) ** 2) / 2)

    return plain(stopping=lambda t, s: offer(t, jnp)), lambda t, s: offer(max(t, date)) + 0 * s


@listed
def switch_in_time(date=0.39):
    problem = plain(reward=lambda t, s, a: 100 * a * (t - date), actions=fq.Discrete([-1, 1]))
    return problem, lambda t, s: 50 * ((1 - date) ** 2 + (date - t) * abs(date - t)) + 0 * s


@listed
def window(start=0.613, length=2e-3):
    """An action that is allowed for a moment only."""
    problem = plain(
        reward=lambda t, s, a: 500 * a,
        feasible=lambda t, s, a: (a == 0) | ((start < t) & (t < start + length)),
        actions=fq.Discrete([0, 1]),
    )
    return problem, lambda t, s: 500 * length * (t < start) + 0 * s


@listed
def distant_strike(strike=5.0):
    """A perpetual call that is exercised 30 times above the box."""
    problem = perpetual(
        drift=lambda t, s, a: 0.03 * s,
        diffusion=lambda t, s, a: 0.1 * s,
        stopping=lambda t, s: s - strike,
        discount=0.05,
        states=fq.Box([0.5], [1]),
    )
    return problem, lambda t, s: textbook.perpetual_call(
        s, strike, textbook.powers(0.01, 0.03, 0.05)[1]
    )


@listed
def strong_control(strength=40.0):
    """The Cole-Hopf transform makes this equation linear."""
    problem = plain(
        drift=lambda t, s, a: 2 * strength**0.5 * a,
        diffusion=2**0.5,
        reward=lambda t, s, a: a**2,
        terminal=lambda s: jnp.log((1 + s**2) / 2),
        actions=fq.Box([-7], [7]),
        minimize=True,
    )

    def exact(t, s):
        y, dy = np.linspace(-2, 2, 2001, retstep=True)
        density = np.exp(-((y - s[:, None]) ** 2) / (4 * (1 - t))) / np.sqrt(4 * np.pi * (1 - t))
        return -np.log(density @ ((1 + y**2) / 2) ** -strength * dy) / strength

    return problem, exact


@listed
def capped_call(cap=113.7, rate=0.05, payout=0.02, volatility=0.25):
    problem = perpetual(
        drift=lambda t, s, a: (rate - payout) * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: jnp.clip(s, 100, cap) - 100,
        discount=rate,
        states=fq.Box([70], [130]),
    )
    power = textbook.powers(volatility**2, rate - payout, rate)[1]
    return problem, lambda t, s: (cap - 100) * np.minimum(s / cap, 1) ** power


@listed
def one_touch(level=107.3, rate=0.05, volatility=0.25):
    """An American digital call."""
    problem = plain(
        drift=lambda t, s, a: rate * s,
        diffusion=lambda t, s, a: volatility * s,
        stopping=lambda t, s: s >= level,
        terminal=lambda s: s >= level,
        discount=rate,
        states=fq.Box([70], [130]),
    )

    def exact(t, s):
        x, root = np.maximum(np.log(level / s), 0) / volatility, np.sqrt(1 - t)
        mu = rate / volatility - volatility / 2
        b = math.sqrt(mu**2 + 2 * rate)
        return sum(
            np.exp(x * (mu - k * b)) * special.ndtr(k * b * root - x / root) for k in (1, -1)
        )

    return problem, exact


def merton(actions, rate=0.03, premium=0.05, volatility=0.25, impatience=0.1, aversion=3.0):
    problem = perpetual(
        drift=lambda t, s, a: (rate + premium * a[1] - a[0]) * s,
        diffusion=lambda t, s, a: volatility * a[1] * s,
        reward=lambda t, s, a: (a[0] * s) ** (1 - aversion) / (1 - aversion),
        discount=impatience,
        states=fq.Box([1], [4]),
        actions=actions,
    )
    eaten = (
        impatience + (aversion - 1) * (rate + (premium / volatility) ** 2 / 2 / aversion)
    ) / aversion
    return problem, lambda t, s: eaten**-aversion * s ** (1 - aversion) / (1 - aversion)


@listed
def wide_shares():
    """Merton's consumption, with a box of actions a thousand times too wide."""
    return merton(fq.Box([1e-4, -50], [50, 50]))


@listed
def free_shares():
    return merton(fq.Box([0, -math.inf], [math.inf, math.inf]))


@listed
def free_amounts(rate=0.03, premium=0.05, volatility=0.25, impatience=0.1):
    """The same in amounts of money, until ruin, with a risk aversion of 1/2."""
    problem = perpetual(
        drift=lambda t, s, a: rate * s + premium * a[1] - a[0],
        diffusion=lambda t, s, a: volatility * a[1],
        reward=lambda t, s, a: 2 * jnp.sqrt(a[0]),
        discount=impatience,
        states=fq.Box([0], [4], [("absorb", "open")]),
        actions=fq.Box([0, -math.inf], [math.inf, math.inf]),
    )
    eaten = 2 * impatience - rate - (premium / volatility) ** 2
    return problem, lambda t, s: 2 * np.sqrt(s / eaten)


@listed
def cake(impatience=0.1):
    problem = perpetual(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: 2 * jnp.sqrt(a),
        discount=impatience,
        states=fq.Box([0], [1], [("absorb", "open")]),
        actions=POSITIVE,
    )
    return problem, lambda t, s: np.sqrt(2 * s / impatience)


@listed
def rationed_cake():
    """A constraint, and not a face, keeps the stock from going negative."""
    problem = plain(
        drift=lambda t, s, a: -a,
        diffusion=None,
        reward=lambda t, s, a: a,
        feasible=lambda t, s, a: a <= 3 * s,
        states=fq.Box([0], [1]),
        actions=fq.Box([0], [5]),
    )
    return problem, lambda t, s: -s * np.expm1(-3 * (1 - t))


@listed
def ramsey(share=0.4, decay=0.1, volatility=0.15, impatience=0.1):
    """`textbook.growth` as it is usually written: consumption is any amount, and can empty k."""
    problem = perpetual(
        drift=lambda t, s, a: s**share - decay * s - a,
        diffusion=lambda t, s, a: volatility * s,
        reward=lambda t, s, a: a ** (1 - share) / (1 - share),
        discount=impatience,
        states=fq.Box([1], [8]),
        actions=POSITIVE,
    )
    return problem, textbook.growth(share, decay, volatility, impatience)[1]


@listed
def ramsey_with_shocks(share=0.4, decay=0.1, speed=0.3, swing=0.1, impatience=0.1):
    """Capital has no noise. Productivity, the second state, reverts to 1."""
    problem = perpetual(
        drift=lambda t, s, a: jnp.array(
            [s[1] * s[0] ** share - decay * s[0] - a[0], speed * (1 - s[1])]
        ),
        diffusion=lambda t, s, a: jnp.array([[0.0], [swing * s[1]]]),
        reward=lambda t, s, a: a ** (1 - share) / (1 - share),
        discount=impatience,
        states=fq.Box([1, 0.8], [8, 1.2]),
        actions=POSITIVE,
    )
    eaten = (impatience + (1 - share) * decay) / share

    def exact(t, k, z):
        return eaten**-share * (
            k ** (1 - share) / (1 - share) + 1 / impatience + (z - 1) / (impatience + speed)
        )

    return problem, exact


@listed
def reinsurance(income=1.0, risk=1.0, rate=0.5):
    """Hojgaard and Taksar's insurer. Near ruin it cedes all its risk, and pays out at any rate."""
    problem = perpetual(
        drift=lambda t, s, a: income * a[0] - a[1],
        diffusion=lambda t, s, a: risk * a[0],
        reward=lambda t, s, a: a[1],
        discount=rate,
        states=fq.Box([0], [3], [("absorb", "open")]),
        actions=fq.Box([0, 0], [1, math.inf]),
    )
    power = rate / (rate + (income / risk) ** 2 / 2)
    kept, roots = risk**2 * (1 - power) / income, np.roots([risk**2 / 2, income, -rate])
    weights = np.linalg.solve([[1, 1], roots], [1, power / kept])

    def middle(x, order=0):
        return np.exp(np.multiply.outer(x - kept, roots)) @ (weights * roots**order)

    barrier = optimize.brentq(middle, kept, 10, (2,))

    def exact(t, s):
        below = np.where(s < kept, (s / kept) ** power, middle(np.minimum(s, barrier)))
        return below / middle(barrier, 1) + np.maximum(s - barrier, 0)

    return problem, exact


@listed
def lump_sums(income=1.0, risk=0.3, rate=0.05):
    """De Finetti's dividends. In float32, the drift under a huge payout has lost the income."""
    problem = perpetual(
        drift=lambda t, s, a: income - a,
        diffusion=risk,
        reward=lambda t, s, a: a,
        discount=rate,
        states=fq.Box([0], [3], [("absorb", "open")]),
        actions=POSITIVE,
    )
    low, high = np.sort(np.roots([risk**2 / 2, income, -rate]))
    barrier = 2 * math.log(-low / high) / (high - low)

    def exact(t, s):
        x, slope = (
            np.minimum(s, barrier),
            high * math.exp(high * barrier) - low * math.exp(low * barrier),
        )
        return (np.exp(high * x) - np.exp(low * x)) / slope + s - x

    return problem, exact


@listed
def toll(price=0.05):
    """The quickest way out, if one door has a price. V has a kink that no function shows."""
    problem = perpetual(
        drift=lambda t, s, a: a,
        reward=1.0,
        exit_value=lambda t, s: price * (s > 0),
        states=fq.Box([-1], [1], "absorb"),
        actions=UNIT,
        minimize=True,
    )
    return problem, lambda t, s: np.minimum(1 + s, 1 + price - s)


@listed
def spread_option(strike=0.07):
    """Its kink runs across the grid, where no node can meet it."""
    problem = plain(
        diffusion=0.3 * np.array([[1, 0], [0.6, 0.8]]),
        terminal=lambda s: jnp.maximum(s[0] - s[1] - strike, 0),
        states=fq.Box([-1, -1], [1, 1]),
    )

    def exact(t, x, y):
        mean, spread = x - y - strike, 0.3 * math.sqrt(0.8 * (1 - t))
        return mean * special.ndtr(mean / spread) + spread * np.exp(
            -((mean / spread) ** 2) / 2
        ) / math.sqrt(2 * math.pi)

    return problem, exact


@listed
def ruin(income=0.3, price=0.4, risk=1.0):
    """The least chance of ruin, with no discount, when ceding risk has a price."""
    problem = perpetual(
        drift=lambda t, s, a: income - price * (1 - a),
        diffusion=lambda t, s, a: risk * a,
        exit_value=1.0,
        states=fq.Box([0], [3], [("absorb", "open")]),
        actions=fq.Box([0], [1]),
        minimize=True,
    )
    return problem, lambda t, s: np.exp(-s * price**2 / (2 * risk**2 * (price - income)))


def _genes(selection=0.0, **given):
    return perpetual(
        drift=lambda t, s, a: selection * s * (1 - s),
        diffusion=lambda t, s, a: jnp.sqrt(s * (1 - s)),
        states=fq.Box([0], [1], "absorb"),
        **given,
    )


@listed
def fixation(selection=2.0):
    """Kimura's chance that a gene takes over, under the Wright-Fisher diffusion."""
    problem = _genes(selection, exit_value=lambda t, s: s)
    return problem, lambda t, s: np.expm1(-2 * selection * s) / np.expm1(-2 * selection)


@listed
def fixation_time():
    return _genes(reward=1.0), lambda t, s: 2 * (special.entr(s) + special.entr(1 - s))


@listed
def ridge():
    """The best of two actions lies where a narrow ridge meets a bound."""
    problem = plain(
        reward=lambda t, s, a: -100 * (a[1] - 3 * a[0] + 0.4) ** 2 + a[0] + a[1] - s[0] ** 2,
        actions=fq.Box([-1, -1], [1, 1]),
    )
    best = 1 + 1.4 / 3 + 1 / 3600
    return problem, lambda t, s: (1 - t) * (best - s**2 - 0.02 * (1 - t))


@listed
def wedge():
    """The feasible actions are a thin wedge, and the best is its tip."""
    problem = plain(
        reward=lambda t, s, a: a[0] + a[1],
        feasible=lambda t, s, a: (0.6 * a[0] + 0.23 <= a[1]) & (a[1] <= 0.5 * a[0] + 0.3),
        actions=fq.Box([-1, -1], [1, 1]),
    )
    return problem, lambda t, s: 1.35 * (1 - t) + 0 * s


@listed
def ball():
    """Three actions on a curved constraint."""
    problem = plain(
        diffusion=None,
        reward=lambda t, s, a: a @ jnp.array([1.0, 2.0, -2.0]),
        feasible=lambda t, s, a: a @ a <= (0.6 + 0.3 * s[0]) ** 2,
        actions=fq.Box([-1] * 3, [1] * 3),
    )
    return problem, lambda t, s: 3 * (1 - t) * (0.6 + 0.3 * s)


@listed
def narrow_peak():
    def gain(a, xp=np):
        return 2 * xp.exp(-(((a - 0.57) / 0.015) ** 2) / 2) - a**2

    best = gain(np.linspace(0.56, 0.58, 20001)).max()
    problem = plain(reward=lambda t, s, a: gain(a, jnp) - s**2, actions=UNIT)
    return problem, lambda t, s: (1 - t) * (best - s**2 - 0.02 * (1 - t))


@listed
def far_bump():
    """A fast drift crosses a narrow reward, 30 widths of the box away."""
    problem = plain(
        drift=10.0,
        diffusion=0.02,
        reward=lambda t, s, a: 100 * jnp.exp(-(((s - 3.2) / 0.05) ** 2) / 2),
        states=fq.Box([0], [0.1]),
    )
    return problem, lambda t, s: 0.5 * math.sqrt(2 * math.pi) * (t < 0.6) + 0 * s


@listed
def rare_payoff():
    def exact(t, s):
        d = (s - 5.3) / np.sqrt(1 - t)
        return (
            1e6 * np.sqrt(1 - t) * (d * special.ndtr(d) + np.exp(-(d**2) / 2) / np.sqrt(2 * np.pi))
        )

    return plain(diffusion=1.0, terminal=lambda s: 1e6 * jnp.maximum(s - 5.3, 0)), exact


@listed
def eikonal():
    """The least time to leave an interval, with no noise. The value has a kink."""
    problem = perpetual(
        drift=lambda t, s, a: a * (1 + s**2),
        reward=1.0,
        states=fq.Box([-1], [2], "absorb"),
        actions=UNIT,
        minimize=True,
    )
    return problem, lambda t, s: np.minimum(np.arctan(s) + np.pi / 4, np.arctan(2) - np.arctan(s))


@listed
def torus():
    """One noise drives two periodic states along a diagonal."""
    problem = plain(
        drift=[0.5, -1.0],
        diffusion=[[0.4], [-0.3]],
        terminal=lambda s: jnp.cos(s[0] - s[1]),
        states=fq.Box([0, 0], [2 * np.pi] * 2, "periodic"),
    )
    return problem, lambda t, x, y: np.exp(-0.245 * (1 - t)) * np.cos(x - y + 1.5 * (1 - t))


@listed
def three_states():
    """Correlated noise, and a control of the sum of the states, by the Cole-Hopf transform."""
    factor = 0.3 * np.array([[1, 0, 0], [0.5, 0.8, 0], [-0.3, 0.2, 0.9]])
    spread = float(np.sum(factor.sum(axis=0) ** 2))
    problem = plain(
        drift=lambda t, s, a: jnp.full(3, a[0] / 3),
        diffusion=factor,
        reward=lambda t, s, a: -(a**2) / (2 * spread),
        terminal=lambda s: jnp.log(2 + jnp.cos(s.sum())),
        states=fq.Box([-0.5] * 3, [0.5] * 3),
        actions=fq.Box([-math.inf], [math.inf]),
    )
    return problem, lambda t, *s: np.log(2 + np.exp(-spread * (1 - t) / 2) * np.cos(sum(s)))


@listed
def one_date(date=0.3):
    """Exercise is allowed at one instant."""
    problem = plain(stopping=lambda t, s: (t == date) * (1 + s**2))
    return problem, lambda t, s: (t <= date) * (1 + s**2 + 0.04 * (date - t))


@listed
def bold_play(premium=0.4):
    """Browne's best chance of reaching a goal by T. Unbounded bets make V jump at T."""
    problem = plain(
        drift=lambda t, s, a: premium * a,
        diffusion=lambda t, s, a: a,
        terminal=lambda s: s >= 1,
        exit_value=lambda t, s: s > 0.5,
        states=fq.Box([0], [1], "absorb"),
        actions=POSITIVE,
    )
    return problem, lambda t, s: special.ndtr(special.ndtri(s) + premium * np.sqrt(1 - t))


@listed
def steered_digital():
    problem = plain(
        drift=lambda t, s, a: a,
        diffusion=0.3,
        reward=lambda t, s, a: -(a**2),
        terminal=lambda s: s > 0.4,
        actions=fq.Box([-math.inf], [math.inf]),
    )

    def exact(t, s):
        return 0.18 * np.log1p(np.expm1(1 / 0.18) * special.ndtr((s - 0.4) / 0.3 / np.sqrt(1 - t)))

    return problem, exact


@listed
def wave(speed=20.0):
    """Twenty turns of a circle, which long implicit steps damp away on every coarse grid."""
    problem = plain(
        drift=speed,
        diffusion=0.05,
        terminal=lambda s: jnp.sin(2 * jnp.pi * s),
        states=fq.Box([0], [1], "periodic"),
    )

    def exact(t, s):
        return np.sin(2 * np.pi * (s + speed * (1 - t))) * np.exp(-0.005 * np.pi**2 * (1 - t))

    return problem, exact


@listed
def carried_kink():
    """No noise smooths it."""
    problem = plain(
        drift=lambda t, s, a: -s,
        diffusion=None,
        terminal=lambda s: jnp.maximum(s - 0.5, 0),
        states=fq.Box([0], [2]),
    )
    return problem, lambda t, s: np.maximum(s * np.exp(t - 1) - 0.5, 0)


@listed
def corridor():
    """A coupon that is paid only in a small window of time and state."""

    def reward(t, s, a):
        return 100.0 * ((t > 0.9) & (t < 0.91) & (jnp.abs(s - 0.7) < 0.02))

    def exact(t, s):
        spread = 0.05 * np.sqrt(0.9 + (np.arange(40)[:, None] + 0.5) / 4000 - t)
        return (special.ndtr((0.72 - s) / spread) - special.ndtr((0.68 - s) / spread)).mean(axis=0)

    return plain(diffusion=0.05, reward=reward), exact
