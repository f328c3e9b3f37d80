"""Compare asynchronous training of an embedding model with TensorFlow's ParameterServerStrategy."""

from benchmarks.harness import OURS, contestants, medians
from benchmarks.report import best_modes, faster, headline, row, within

TENSORFLOW = "TensorFlow"
COMMANDS = {OURS: "eagerly_training", TENSORFLOW: "tensorflow_training"}
# Each mode is a system and its further arguments. TensorFlow has two ways to give a worker its batch.
MODES = {
    OURS: (OURS,),
    f"{TENSORFLOW}/dataset": (TENSORFLOW, "dataset"),
    f"{TENSORFLOW}/arguments": (TENSORFLOW, "arguments"),
}
SMALL, LARGE = 4_000, 1_000_000
STEPS, ROUNDS = 50, 5
GROUPED_STEPS = 10


def precise_millis(seconds):
    return f"{seconds * 1e3:,.2f} ms"


def parameter_server():
    """Time a step at each table size, and with several steps in each call, which spreads the cost of scheduling."""
    cases = [(SMALL, 1), (LARGE, 1), (LARGE, GROUPED_STEPS)]
    runs = {(case, mode): (case, mode) for case in cases for mode in MODES}
    with contestants(COMMANDS) as systems:

        def sample(run):
            (rows, steps_per_call), mode = run
            system, *options = MODES[mode]
            return systems[system].ask("seconds_per_step", rows, STEPS, steps_per_call, *options)

        medians(runs, sample, rounds=1)  # This round traces the functions and creates the variables.
        seconds = medians(runs, sample, ROUNDS)
    small, large, grouped = (best_modes({mode: seconds[case, mode] for mode in MODES}) for case in cases)
    yield row(f"a parameter-server step, {SMALL:,} rows", small, precise_millis, faster(3, small, TENSORFLOW))
    growth = within(1.2, large[OURS], small[OURS], f"the time with {SMALL:,} rows")
    work = f"a parameter-server step, {LARGE:,} rows"
    yield headline(work, large, precise_millis, [TENSORFLOW], faster(3, large, TENSORFLOW), growth)
    yield headline(f"{work}, {GROUPED_STEPS} steps in each call", grouped, precise_millis, [TENSORFLOW])


TABLES = [parameter_server]
