"""Choose the table of rates in `leanstep.codecs.dither`, and print it.

Each rate is far from all simple fractions, so its noise is even over time. Every rate resonates at some
periods, and the search spreads those: it lowers the largest variance, relative to random rounding's, that the
256 rates have together at any period up to 1,000.
"""

import numpy as np

LOW_HALF = 40503
"""The lower 16 bits of every rate: the golden ratio."""

COUNT = 256
PERIODS = np.arange(1, 1001)


def even_rates(count: int) -> np.ndarray:
    """Those with the largest minimum of q·‖q·rate‖, over the continued fraction's denominators q."""
    rates = (np.arange(1 << 16, dtype=np.int64) << 16) + LOW_HALF
    previous_rest = np.full_like(rates, 1 << 32)
    rest = rates
    previous_q = np.zeros_like(rates)
    q = np.ones_like(rates)
    evenness = np.full_like(rates, 1 << 32)
    while (is_live := q <= 3000).any():
        evenness = np.where(is_live, np.minimum(evenness, q * rest), evenness)
        quotient = previous_rest // np.maximum(rest, 1)
        previous_rest, rest = rest, previous_rest - quotient * rest
        previous_q, q = q, np.minimum(quotient * q + previous_q, 1 << 20)
    return rates[np.argsort(-evenness, kind="stable")[:count]]


def variances(rates: np.ndarray, steps: int, change: float) -> np.ndarray:
    """For each rate and period, the variance of the summed errors over that of random rounding.

    A value moves by `change` gaps at each step. Its error is a square wave in the noise, and each of that
    wave's harmonics adds up over the repeats as a Fejér kernel.
    """
    repeats = np.maximum(steps // PERIODS, 1).astype(np.float32)
    total = np.ones((len(rates), len(PERIODS)), np.float32)
    for harmonic in range(1, 2 + round(1.5 / change)):
        power = 2 * (np.sin(np.pi * harmonic * change) / (np.pi * harmonic)) ** 2 / (change - change**2)
        angle = (rates[:, None] * PERIODS * harmonic).astype(np.int32) * np.float32(np.pi / 2**32)
        total += power * ((np.sin(repeats * angle) / np.sin(angle)) ** 2 / repeats - 1)
    return total


def main() -> None:
    rates = even_rates(2500)
    cases = [(steps, change) for steps in (300, 1200, 4000, 15000, 60000) for change in (0.1, 0.5)]
    shares = np.hstack([variances(rates, *case) for case in cases]).astype(np.float32) / COUNT
    sharpness = 20
    penalties = np.exp(np.minimum(sharpness * shares, 20))
    chosen = list(range(COUNT))
    total = shares[chosen].sum(0)
    for place in list(range(COUNT)) * 6:
        total -= shares[chosen[place]]
        costs = penalties @ np.exp(sharpness * (total - total.max()))
        costs[chosen[:place] + chosen[place + 1 :]] = np.inf
        chosen[place] = costs.argmin()
        total += shares[chosen[place]]
    print(f"The largest error is {total.max() ** 0.5:.2f} times random rounding's.")
    # Neighbours get distant rates, and so do an element's streams. A rate counts as equal to its negative.
    ranked = sorted(rates[chosen], key=lambda rate: min(rate, (1 << 32) - rate))
    table = np.array(ranked)[np.arange(COUNT) * 159 % COUNT] >> 16
    for row in table.reshape(-1, 16):
        print(" ".join(f"{rate:04x}" for rate in row))


if __name__ == "__main__":
    main()
