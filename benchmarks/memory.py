"""Resident memory through a million ops in a loop."""

from benchmarks.harness import Contestant, print_table

STEP = 200_000


def main():
    with Contestant("eagerly_ops") as ours:
        rows = []
        for step in range(1, 6):
            ours.ask("chain", STEP)
            rows.append([f"{step * STEP:,}", f"{ours.ask('client_mb'):.1f} MB", f"{ours.ask('worker_mb'):.1f} MB"])
    print_table(["ops so far", "client", "worker"], rows)
