import os
import sys


def test_scikit_learn_and_scipy_give_numpys_results_on_remote_tensors(processes):
    process = processes.start(sys.executable, "-m", "tests.ops.libraries", SCIPY_ARRAY_API="1", PYTHONPATH=os.getcwd())
    assert process.finish() == 0, process.output
    assert process.output.count("GaussianMixture agrees") == 2
