"""Changes to the cluster while a context is open."""

import threading

import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_equals, check_product, cluster_of, cpu
from tests.support.waiting import Background, eventually


@eg.function
def two_task_function(x):
    with eg.device(W0):
        y = x @ M
    with eg.device(W1):
        return y + 1


def test_an_update_can_rename_every_job(serve, sync):
    with eg.connect(cluster_of(serve()), sync=sync) as ctx:
        ctx.update(cluster_of(serve(job="other"), job="other"))
        with pytest.raises(errors.InvalidArgumentError, match="Unknown device"):
            xp.asarray(M).to_device(W0)
        check_product("/job:other/task:0")


def test_local_variables_take_the_clients_job_name_at_their_creation():
    def alone(job):
        return eg.ServerDef({job: ["127.0.0.1:0"]}, job)

    variables = [eg.Variable(1.0)]
    with eg.connect(alone("abc")) as ctx:
        variables.append(eg.Variable(2.0))
        ctx.update(alone("def"))
        variables.append(eg.Variable(3.0))
    assert [variable.device for variable in variables] == [cpu(LOCAL), cpu("/job:abc"), cpu("/job:def")]
    assert float(sum(variables)) == 6


def test_an_update_that_changes_nothing_loses_nothing(serve, sync):
    cluster = cluster_of(serve())
    with eg.connect(cluster, sync=sync) as ctx:
        x = xp.asarray(M, device=W0)
        ctx.update(cluster)
        assert_equals(x @ x, MM)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        ctx.update(cluster)


def test_old_and_new_tasks_use_each_others_tensors(serve, sync):
    servers = [serve(0), serve(1)]
    with eg.connect(cluster_of(*servers), sync=sync) as ctx:
        old = xp.asarray(M, device=W0)
        ctx.update(cluster_of(*servers, serve(2)))
        with eg.device(W2):
            product = old @ xp.asarray(M)
        with eg.device(W1):
            assert_equals(product + 1, MM + 1)


def test_a_removed_task_is_unknown_until_it_is_added_again(serve, sync):
    first, second = serve(0), serve(1)
    with eg.connect(cluster_of(first, second), sync=sync) as ctx:
        kept, gone = xp.asarray(M, device=W0), two_task_function(M)
        ctx.update(cluster_of(first))
        assert_equals(kept @ kept, MM)
        for use in (lambda: check_product(W1), lambda: two_task_function(kept)):
            with pytest.raises(errors.InvalidArgumentError, match="Unknown device"):
                use()
        with pytest.raises(errors.AbortedError, match=f"{W1}.* was removed"):
            gone.numpy()
        ctx.update(cluster_of(first, second))
        assert_equals(two_task_function(kept), MM + 1)


def test_functions_run_on_replaced_tasks_without_being_traced_again(serve, sync):
    traces = []
    counted = eg.function(lambda x: traces.append(1) or two_task_function(x))
    first = serve(0)
    with eg.connect(cluster_of(first, serve(1)), sync=sync) as ctx:
        left = xp.asarray(M, device=W0)
        assert_equals(counted(left), MM + 1)
        second = serve(1)
        ctx.update(cluster_of(first, second))
        assert_equals(counted(left), MM + 1)
        ctx.update(cluster_of(serve(0), second))
        for caller in (W0, W1):
            with eg.device(caller):
                assert_equals(counted(M), MM + 1)
    assert len(traces) == 1


def test_a_replaced_tasks_variable_cannot_be_destroyed(serve, sync):
    with eg.connect(cluster_of(serve()), sync=sync) as ctx:
        local, remote = eg.Variable(1.0), eg.Variable(xp.asarray(2.0, device=W0))
        ctx.update(cluster_of(serve()))
        local.destroy()
        with pytest.raises(errors.AbortedError, match="was replaced"):
            remote.destroy()


def test_an_update_that_cannot_reach_a_task_changes_nothing(serve, sync):
    first, absent = serve(0), serve(1)
    absent.stop()
    with eg.connect(cluster_of(first), sync=sync) as ctx:
        x = xp.asarray(M, device=W0)
        with pytest.raises(errors.UnavailableError, match=f"{W1}.*{absent.address}.*refused"):
            ctx.update(cluster_of(first, absent), timeout=0.3)
        assert ctx.devices() == [cpu(LOCAL), cpu(W0)]
        ctx.update(cluster_of(first))
        assert_equals(x @ x, MM)


def test_work_in_flight_survives_the_replacement_of_its_source(serve, sync):
    first = serve(0)
    square = eg.function(lambda x: x @ x)
    with eg.connect(cluster_of(first, serve(1)), sync=sync) as ctx:
        inputs = [xp.asarray(M, device=W1) for _ in range(10)]
        with eg.device(W0):
            results = list(map(square, inputs))
        ctx.update(cluster_of(first, serve(1)))
        for result in results:
            assert_equals(result, MM)


def test_threads_keep_calling_while_another_task_is_replaced(serve, sync):
    first, spares, done = serve(0), [serve(1), serve(1)], threading.Event()
    square = eg.function(lambda x: x @ x)

    def call():
        with eg.device(W0):
            while not done.is_set():
                assert_equals(square(M), MM)

    with eg.connect(cluster_of(first, spares[0]), sync=sync) as ctx:
        callers = [Background(call) for _ in range(2)]
        for iteration in range(10):
            ctx.update(cluster_of(first, spares[iteration % 2]))
        done.set()
        for caller in callers:
            caller.result()


def test_an_update_recognises_a_restart_at_the_same_address(serve, fixed_address):
    first, second = serve(0), serve(1, address=fixed_address)
    with eg.connect(cluster_of(first, second)) as ctx:
        old = two_task_function(M)
        second.stop()
        second.start()
        ctx.update(cluster_of(first, second))
        assert_equals(two_task_function(M), MM + 1)
        with pytest.raises(errors.AbortedError, match=f"lost when task {W1} restarted"):
            old.numpy()


def test_is_alive_reports_whether_a_task_is_running(serve):
    running, down = serve(0), serve(1)
    with eg.connect(cluster_of(running, down)) as ctx:
        down.stop()
        assert [ctx.is_alive(task) for task in (LOCAL, W0, W1)] == [True, True, False]
        with pytest.raises(errors.InvalidArgumentError, match="not in this cluster"):
            ctx.is_alive(W2)


def test_connecting_twice_or_to_no_workers_is_allowed_except_in_a_workers_scope(serve):
    cluster = cluster_of(serve())
    with eg.connect(cluster), eg.connect(cluster):
        check_product(W0)
        with eg.device(W0), pytest.raises(errors.FailedPreconditionError, match="device scope"):
            eg.connect(cluster)
    with eg.connect({}) as ctx:
        assert ctx.devices() == [cpu(LOCAL)]


def test_filters_hide_parameter_servers_from_each_other(serve):
    cluster = {**cluster_of(serve()), **cluster_of(serve(0, "ps"), serve(1, "ps"), job="ps")}
    tasks = "".join(f'tasks {{ key: {index} value {{ device_filters: "/job:worker" }} }}' for index in range(2))
    plain = eg.ServerDef(cluster, "")
    filtered = eg.ServerDef.from_bytes(
        f'{plain.to_text()} cluster_device_filters {{ jobs {{ name: "ps" {tasks} }} }}'.encode()
    )
    with eg.connect(filtered):
        a, b = (eg.Variable(xp.asarray(index + 1, device=f"/job:ps/task:{index}")) for index in range(2))
        add = eg.function(lambda: a + b)
        with eg.device(W0):
            assert int(add()) == 3
        with eg.device("/job:ps/task:0"), pytest.raises(errors.InvalidArgumentError, match="filters hide them"):
            add()
    with eg.connect(plain) as ctx, pytest.warns(UserWarning, match="filters .* ignored"):
        ctx.update(filtered)


def test_a_context_follows_the_registry(serve, coordinator):
    serve(0, coordinator=coordinator.address)
    with eg.connect(coordinator.address) as ctx:
        second = serve(1, coordinator=coordinator.address)
        assert_equals(two_task_function(M), MM + 1)
        second.stop()
        eventually(lambda: cpu(W1) not in ctx.devices())
        serve(1, coordinator=coordinator.address)
        assert_equals(two_task_function(M), MM + 1)


def test_workers_register_again_with_a_coordinator_that_lost_its_state(serve, fixed_address):
    with eg.Coordinator(fixed_address) as coordinator, serve(0, coordinator=fixed_address), eg.connect(fixed_address):
        x = xp.asarray(M, device=W0)
        coordinator.stop()
        assert_equals(x @ x, MM)
        coordinator.start()
        with eg.connect(fixed_address, wait_for={"worker": 1}):
            check_product(W0)
        assert_equals(x @ x, MM)


def test_a_replaced_worker_does_not_register_again(serve, coordinator, join, caplog):
    serve(0, coordinator=coordinator.address)
    successor = serve(0, coordinator=coordinator.address)
    eventually(lambda: "stays out" in caplog.text)
    member = join().members()[W0]
    assert (member.address, member.incarnation) == (successor.address, 2)


@pytest.mark.parametrize("is_agent_first", [True, False])
def test_a_worker_and_an_agent_of_one_process_share_their_task(serve, coordinator, join, is_agent_first):
    agent = join(0) if is_agent_first else None
    server = serve(0, coordinator=coordinator.address)
    agent = agent or join(0)
    eventually(lambda: agent.members()[W0].address == server.address)
    server.stop()
    agent.barrier("still a member")
