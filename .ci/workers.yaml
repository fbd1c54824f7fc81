# SPDX-License-Identifier: Apache-2.0
# Two halves of the tests that take about as long as each other. A new
# checkout has no timings, and stestr would deal the slow tests out by chance.
- worker:
    - ^tests\.functional\.test_(reference_host|life_cycle)\.
- worker:
    - ^(?!tests\.functional\.test_(reference_host|life_cycle)\.)
