"""`lesion calibrate`: error rates, measured where the answer is known."""

from collections.abc import Sequence

from scipy.stats import binomtest

from lesion.records.answers import Rate


def rate(hits: Sequence[bool]) -> Rate:
    count = int(sum(hits))
    return Rate(count=count, of=len(hits), rate=count / len(hits), ci=binomtest(count, len(hits)).proportion_ci())
