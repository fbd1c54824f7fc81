# SPDX-License-Identifier: Apache-2.0
"""The ``sharing`` benchmark's classes and ratios, on made-up moments."""

import random
import unittest

from benchmarks import sharing

NEAR, FAR, LOST = (45, 75), (195, 255), (0, 0)


def moments(kinds, gain=1.0, seed=0):
    """Return a moment for each pair of ranges, from before and after."""
    pick = random.Random(seed)
    return [
        {
            'emulated': 0,
            'amd': 1,
            'memory': pick.uniform(120, 150),
            'before': pick.uniform(*before),
            'after': pick.uniform(*after),
            'bandwidth': 11.0 if before == NEAR else 4.4,
            'SET': 1e5 * pick.lognormvariate(0, 0.05),
            'GET': 1e5
            * pick.lognormvariate(0, 0.05)
            * (gain if before == after == NEAR else 1),
        }
        for before, after in kinds
    ]


def mixed(near, far, seed=0):
    kinds = [(NEAR, NEAR)] * near + [(FAR, FAR)] * far
    kinds += [(NEAR, FAR), (FAR, NEAR), (LOST, NEAR), (FAR, LOST)] * 3
    random.Random(seed).shuffle(kinds)
    return kinds


class SharingTest(unittest.TestCase):
    def test_a_moment_has_a_class_if_both_probes_agree(self):
        known = {(NEAR, NEAR): True, (FAR, FAR): False}
        for seed, near in enumerate((20, 40, 135, 250, 440)):
            kinds = mixed(near, 500 - near, seed)
            self.assertEqual(
                [known.get(kind) for kind in kinds],
                sharing.classify(moments(kinds, seed=seed)),
                near,
            )

    def test_a_gain_is_found_where_there_is_one(self):
        table = sharing.compare(moments(mixed(50, 100), gain=1.25))
        self.assertIn('One L3 (50 moments)', table.header)
        _, bandwidth, same, faster = table.rows
        self.assertEqual(
            ('11.0', '4.4', '2.50', '2.50 to 2.50'), bandwidth[1:]
        )
        for row, truth in (same, 1), (faster, 1.25):
            low, high = map(float, row[-1].split(' to '))
            self.assertTrue(low <= truth <= high < low + 0.1, row)

    def test_one_class_gives_no_figure(self):
        noise = [((130, 900), (130, 900))] * 30
        for reason, kinds in (
            ('in 100% of 200', [(NEAR, NEAR)] * 100),
            # So few slow probes may be noise.
            ('in 95% of 1018', mixed(480, 20)),
            ('in 0% of 200', [(FAR, FAR)] * 100),
            ('in 0% of 400', [(FAR, FAR)] * 100 + [((400, 450),) * 2] * 100),
            ('in 19 moments and not in 100', mixed(19, 100)),
            ('in 0 moments and not in 0', [(NEAR, FAR)] * 100),
            ('too busy', [(LOST, LOST)] * 100),
            ('noise', [(NEAR, NEAR)] * 100 + noise),
        ):
            with (
                self.subTest(reason),
                self.assertRaisesRegex(sharing.OneClassError, reason),
            ):
                sharing.classify(moments(kinds))
