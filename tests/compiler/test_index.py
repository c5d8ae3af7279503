"""Index arithmetic is simplified, and must still give what Python's does."""

import itertools
import random

from kernelloop.compiler.ir.index import Var, flatten, unflatten


def test_simplified_indices_keep_their_values_and_bounds():
    rng = random.Random(0)
    for _ in range(300):
        variables = [Var("v", rng.randint(2, 7)) for _ in range(2)]
        points = [
            dict(zip(variables, at, strict=True)) for at in itertools.product(*(range(v.size) for v in variables))
        ]
        known = [(var.index, [point[var] for point in points]) for var in variables]
        for _ in range(6):
            (a, first), (b, second), n = rng.choice(known), rng.choice(known), rng.choice([2, 3, 4, 6, 8])
            index, values = rng.choice(
                [
                    (a * n + b, [x * n + y for x, y in zip(first, second, strict=True)]),
                    (a - b - n, [x - y - n for x, y in zip(first, second, strict=True)]),
                    (a // n, [x // n for x in first]),
                    (a % n, [x % n for x in first]),
                ]
            )
            assert [index.at(point) for point in points] == values
            assert index.bounds[0] <= min(values) <= max(values) <= index.bounds[1]
            assert all(isinstance(atom, Var) or atom.of.bounds[0] >= 0 for atom in index.atoms())
            known.append((index, values))


def test_a_view_of_a_view_costs_nothing():
    flat = Var("flat", 3 * 5 * 7).index
    assert flatten(unflatten(flat, (3, 5, 7)), (3, 5, 7)) == flat
