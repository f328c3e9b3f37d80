"""The agents of a process share their threads and their gRPC connection."""

import gc
import ssl

import eagerly as eg
from tests.support.certificates import issue

MANY_AGENTS = """
import asyncio, resource, threading

async def main(address, count):
    before = threading.active_count()
    tasks = [f"/job:worker/task:{index}" for index in range(count)]
    agents = [eg.AsyncAgent(address, task=task, jobs={"worker": count}) for task in tasks]
    await asyncio.gather(*(agent.barrier("all") for agent in agents))
    counts = await asyncio.gather(*(agent.increment("count") for agent in agents))
    assert sorted(counts) == list(range(1, count + 1))
    added = threading.active_count() - before
    await asyncio.gather(*(agent.close() for agent in agents))
    print(max(added, threading.active_count() - before))

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
asyncio.run(main(sys.argv[1], 2000))
"""


def test_2000_async_agents_add_few_threads_and_fit_the_usual_limit_on_open_files(processes):
    coordinator = processes.server("coordinator", "--state", "memory", "--listen", "127.0.0.1:0")
    assert int(processes.output_of(MANY_AGENTS, coordinator.address)) <= 10


def test_agents_share_the_tls_settings_of_their_direct_links(keep, tmp_path):
    """Building them for each link would stall the I/O thread for as long as the root certificates take to parse."""

    def count_ssl_contexts():
        gc.collect()
        return sum(type(found) is ssl.SSLContext for found in gc.get_objects())

    tls = issue(tmp_path, "127.0.0.1")
    coordinator = keep(eg.Coordinator(tls=tls, direct=True))
    before = count_ssl_contexts()
    for _ in range(5):
        keep(eg.Agent(coordinator.address, tls=tls, direct=True))
    assert count_ssl_contexts() - before <= 1


def test_a_call_from_the_io_thread_is_refused_and_does_not_hang(processes):
    output = processes.output_of(
        """
        import logging

        class Publisher(logging.Handler):
            def emit(self, record):
                try:
                    agent.insert("log", record.getMessage(), overwrite=True)
                except eg.errors.FailedPreconditionError as error:
                    print(error)

        with eg.Coordinator() as coordinator, eg.Agent(coordinator.address) as agent:
            logging.getLogger("eagerly").addHandler(Publisher())
            logging.getLogger("eagerly").setLevel("INFO")
            eg.Agent(coordinator.address, task="/job:worker/task:0").report_error("out of memory")
            assert agent.increment("count") == 1
        """
    )
    assert "eagerly's own I/O thread" in output
