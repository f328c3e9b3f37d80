import os
import signal
import socket
import threading

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from tests.coordination.staging import failure, member_process, status_of, task
from tests.support.relay import Relay
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

THIS_PROCESS = f"pid {os.getpid()} on {socket.gethostname()}"


def stacks_of(agent, name, timeout=TEST_TIMEOUT_S):
    return agent._connection.ask(requests.get_stacks(name, timeout))[1]


def test_the_host_and_pid_of_members_and_other_agents_survive_a_restart(durable):
    durable.join(0).close()
    observer = durable.join()
    with observer.lock("lock"):
        durable.restart()
        for record in observer.members()[task(0)], status_of(observer).locks[0]:
            assert (record.host, record.pid) == (socket.gethostname(), os.getpid())


def test_the_commands_show_a_stuck_members_stacks_and_then_preempt_it(coordinator, join, processes):
    body = """
        import threading

        def load_batch():
            print("loading")
            time.sleep(600)

        agent.should_stop(41)
        threading.Thread(target=load_batch, name="loader \\x1b[2J", daemon=True).start()
        agent.get("never inserted")
    """
    process = member_process(processes, coordinator.address, 0, body)
    process.expect("loading")
    observer = join()
    eventually(lambda: status_of(observer).gets)
    output = processes.eagerly("stack", task(0), "--coordinator", coordinator.address).stdout.decode()
    heading = f"{task(0)} (pid {process.pid} on {socket.gethostname()})"
    assert output.startswith(f"{heading}\n\nThread 'MainThread'")
    assert output.index('agent.get("never inserted")') < output.index("in load_batch") < output.index("eagerly-io")
    assert "\x1b" not in output

    assert processes.eagerly("preempt", task(0), "--coordinator", coordinator.address).returncode == 0
    eventually(lambda: status_of(observer).preemptions[0].stop_step == 42)

    process.signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
    error = failure(Background(stacks_of, observer, task(0), 0.05), errors.DeadlineExceededError, "stopped.*GIL")
    assert heading in str(error) and f"py-spy dump --pid {process.pid}" in str(error)
    process.signal(signal.SIGCONT)
    assert "in load_batch" in stacks_of(observer, task(0))


def test_a_worker_and_a_failed_member_answer(coordinator, join):
    member = join(0)
    member.report_error("broken")
    with eg.Server(eg.ServerDef({"ps": ["127.0.0.1:0"]}, "ps"), coordinator=coordinator.address):
        for name in "/job:ps/task:0", task(0):
            assert "in test_a_worker_and_a_failed_member_answer" in stacks_of(join(), name)


def test_a_task_that_cannot_answer_is_explained(durable):
    observer = durable.join()
    failure(Background(stacks_of, observer, task(0)), errors.NotFoundError, "has not registered")
    durable.join(0).close()
    assert THIS_PROCESS in str(failure(Background(stacks_of, observer, task(0)), errors.UnavailableError, "it left"))
    with Relay(durable.address) as relay:
        remote = durable.join(0, relay.address)
        relay.refuse_new()
        durable.restart()
        failure(Background(stacks_of, observer, task(0)), errors.UnavailableError, "disconnected.*py-spy")
        relay.accept_new()
        eventually(lambda: Background(stacks_of, observer, task(0)).exception() is None)

        relay.lose_replies()
        asker = durable.join(1)
        call = Background(stacks_of, asker, task(0))
        eventually(lambda: asker._connection.session.unanswered)
        asker.members()  # The coordinator handles one agent's requests in order.
        durable.join(0)
        assert THIS_PROCESS in str(failure(call, errors.UnavailableError, "dead .replaced"))
        relay.cut()
        remote.close()


def test_a_read_only_token_can_neither_ask_for_stacks_nor_preempt(deploy):
    deployment = deploy(token="full", read_only_token="viewer")
    member, viewer = deployment.join(0, token="full"), deployment.join(token="viewer")
    failure(Background(stacks_of, viewer, task(0)), errors.PermissionDeniedError, "read-only")
    failure(Background(viewer.preempt), errors.PermissionDeniedError, "read-only")
    assert not member.should_stop(0)


def test_the_text_is_bounded(join, monkeypatch):
    reached, release = threading.Event(), threading.Event()

    def recurse(depth):
        if depth:
            return recurse(depth - 1)
        reached.set()
        return release.wait(TEST_TIMEOUT_S)

    member, deep = join(0), Background(recurse, limits.MAX_STACK_FRAMES)
    reached.wait(TEST_TIMEOUT_S)
    assert "outer frames are omitted" in stacks_of(member, task(0))
    monkeypatch.setattr(limits, "MAX_STACKS_BYTES", 500)
    text = stacks_of(member, task(0))
    assert len(text) <= 500 and text.endswith("has reached its size limit.]")
    release.set()
    assert deep.result()
