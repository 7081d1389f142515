"""The long run, `make simulate`. It exits with status 1 if it finds a divergence."""

import argparse
import logging
import multiprocessing
import sys
import time

from simulation.checker import check_seed

_SEEDS_PER_WORKER = 100
"""The engine never releases the coroutines of a stopped task, so the worker process is replaced regularly."""


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--crash-points", type=int, default=100_000, help="how many to check")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-divergences", type=int, default=1, help="stop after this many")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    seed, crash_point_count, divergence_count, started_at = options.first_seed, 0, 0, time.monotonic()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=_SEEDS_PER_WORKER) as pool:
        is_done = False
        while not is_done:
            report = pool.apply(check_seed, [seed])
            crash_point_count += report.crash_point_count
            if report.divergence:
                divergence_count += 1
                print(report.divergence, flush=True)
            is_done = crash_point_count >= options.crash_points or divergence_count >= options.max_divergences
            if is_done or seed % _SEEDS_PER_WORKER == _SEEDS_PER_WORKER - 1:
                print(
                    f"seeds {options.first_seed} to {seed}: {crash_point_count} crash points, "
                    f"{divergence_count} divergences, {time.monotonic() - started_at:.0f} s",
                    flush=True,
                )
            seed += 1
    return bool(divergence_count)


sys.exit(main())
