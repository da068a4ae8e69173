"""A loop is told by the places at which it draws, so those must not shift as Python warms up."""

import sys

from torchcrew.runtime.positions import position_of


def test_a_call_keeps_its_place_when_python_specialises_it():
    def callers():
        while True:
            yield position_of(sys._getframe(1))

    places, seen = callers(), set()
    for _ in range(200):
        seen |= {next(places), next(places)}
        for place in places:
            seen.add(place)
            break
    assert len(seen) == 3
