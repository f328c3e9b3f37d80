"""Calls are safe when the library's threads no longer exist, as at the interpreter's exit or after a fork."""

import pytest

from tests.support.arrays import W0


@pytest.mark.parametrize(
    "server",
    ["eg.Coordinator(http='127.0.0.1:0')", "eg.Server(eg.ServerDef({'w': ['127.0.0.1:0']}, 'w'), http='127.0.0.1:0')"],
    ids=["coordinator", "worker"],
)
def test_a_server_that_is_stopped_while_the_interpreter_finalizes_lets_it_exit(processes, server):
    output = processes.output_of(
        f"""
        def serve():
            with {server}:
                yield

        suspended = serve()
        next(suspended)
        """
    )
    assert output == ""


def test_a_read_while_the_interpreter_finalizes_raises(processes):
    output = processes.output_of(
        """
        def report(loss, error_class=eg.errors.FailedPreconditionError):
            try:
                yield float(loss)
            finally:
                try:
                    float(loss)
                except error_class as error:
                    print(error)

        suspended = report(eg.xp.asarray(1.0) + 1)
        next(suspended)
        """
    )
    assert "atexit" in output


def test_a_forked_child_cannot_cancel_its_parents_work(processes):
    output = processes.output_of(
        f"""
        with eg.LocalCluster({{"worker": 1}}) as cluster, eg.connect(cluster) as ctx:
            with eg.device("{W0}"), eg.CancellationToken() as token:
                waiting = eg.keys.get("go", (), eg.xp.int64)
            eg.xp.asarray(1, device="{W0}").numpy()
            if not (child := os.fork()):
                token.cancel()
                os._exit(0)
            os.waitpid(child, 0)
            eg.xp.asarray(1, device="{W0}").numpy()
            with eg.device("/job:localhost"):
                eg.keys.insert("go", eg.xp.asarray(7))
            print(int(waiting))
        """
    )
    assert output.endswith("7\n")
