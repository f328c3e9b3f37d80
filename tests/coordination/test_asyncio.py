import asyncio
import inspect

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import await_waiters, task, waiters


def test_sync_and_async_agents_take_the_same_arguments():
    def parameters(agent_class):
        methods = inspect.getmembers(agent_class, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods if not name.startswith("_")}

    assert parameters(eg.AsyncAgent) == parameters(eg.Agent)


def test_async_agents_support_every_agent_operation(coordinator):
    async def member(index):
        async with eg.AsyncAgent(coordinator.address, task=task(index), jobs={"worker": 2}) as agent:
            await agent.wait_for_all()
            async with agent.watch("rank") as watch:
                await agent.insert(f"rank/{index}", "here")
                assert {(await anext(watch)).key for _ in range(2)} == {"rank/0", "rank/1"}
            assert [event async for event in watch] == []
            async with agent.lock("lock"):
                await agent.insert("inside", "")
                assert await agent.delete("inside") == 1
            won = await agent.compare_and_swap("leader", None, str(index))
            await agent.increment("n")
            await agent.barrier("b")
            assert await agent.get("n") == await agent.try_get("n") == b"2"
            assert len(await agent.list("rank")) == len(await agent.members()) == 2
            assert await agent.alive_tasks() == [task(0), task(1)]
            return won

    async def main():
        return await asyncio.gather(member(0), member(1))

    assert sum(asyncio.run(main())) == 1


def test_async_agents_raise_the_same_errors_as_sync_agents(coordinator):
    async def main():
        agent = await eg.AsyncAgent(coordinator.address, task=task(0), jobs={"worker": 2})
        with pytest.raises(errors.InvalidArgumentError, match="declares"):
            await eg.AsyncAgent(coordinator.address, jobs={"worker": 3})
        with pytest.raises(errors.DeadlineExceededError) as caught:
            await agent.barrier("b", timeout=0.05)
        assert caught.value.missing == {task(1): "never registered"}
        with pytest.raises(errors.DeadlineExceededError):
            await anext(agent.watch(timeout=0.05))
        await agent.cancel_barrier("c")
        members = agent.watch_members()
        await agent.report_error("broken")
        assert [(await anext(members)).state for _ in range(2)] == ["alive", "failed"]
        await agent.close()

    asyncio.run(main())


def test_cancelling_a_call_withdraws_its_wait(coordinator, join):
    observer = join()

    async def main():
        async with eg.AsyncAgent(coordinator.address) as agent:
            call = asyncio.create_task(agent.get("k"))
            await asyncio.to_thread(await_waiters, observer, "k")
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            await agent.increment("n")
            assert waiters(observer, "k") == []

    asyncio.run(main())


def test_agents_work_inside_users_event_loops_with_nothing_on_stderr(processes):
    source = """
        import asyncio, grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        async def main():
            with eg.Coordinator() as coordinator, eg.Agent(coordinator.address) as blocking:
                async with eg.AsyncAgent(coordinator.address) as agent:
                    parked = [asyncio.create_task(agent.get("go")) for _ in range(500)]
                    await agent.insert("big", bytes(16 << 20))
                    reading = asyncio.create_task(agent.get("big"))
                    await asyncio.sleep(0)
                    with grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)]) as channel:
                        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
                    assert answer.status == answer.SERVING
                    blocking.insert("go", "1")
                    assert await asyncio.gather(*parked) == [b"1"] * 500
                    assert len(await reading) == 16 << 20
                eg.AsyncAgent(coordinator.address).watch()

        for _ in range(2):
            asyncio.run(main())
    """
    assert processes.output_of(source) == ""


def test_a_failed_unlock_does_not_hide_the_exception_of_the_block(coordinator):
    async def main():
        agent = await eg.AsyncAgent(coordinator.address, task=task(0))
        with pytest.raises(ZeroDivisionError):
            async with agent.lock("lock"):
                await agent.close()
                raise ZeroDivisionError

    asyncio.run(main())
