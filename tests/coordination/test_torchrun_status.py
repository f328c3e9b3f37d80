"""How status shows torchrun's launchers. tests/slow/test_torch.py checks the same with real launchers."""

import json
import urllib.request

import eagerly as eg
from eagerly_coordination.monitoring.torchrun import record_launcher


def test_status_and_the_page_name_missing_nodes_and_a_restarted_launcher_keeps_its_index(keep, processes):
    def launcher(host, pid, job="my/job", nodes=3):
        agent = keep(eg.Agent(coordinator.address))
        record_launcher(agent, job, nodes, host, pid)
        return agent

    def status(*flags):
        return processes.eagerly("status", "--coordinator", coordinator.address, *flags).stdout.decode()

    coordinator = keep(eg.Coordinator(http="127.0.0.1:0"))
    launcher("ended", 1, job="over").close()
    first, second = launcher("a", 2), launcher("b", 3)
    second.insert("torchrun-nodes/junk/launcher/0", b"\xff")
    launcher("z", 9, job="large", nodes=1000)
    first.close()
    missing = "1 of 3 nodes alive. Missing: node 0 (gone: a, pid 2), node 2 (never registered)"
    text = status()
    assert missing in text and "node 20 (never registered), and 979 more" in text and "0 of 0" not in text
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{coordinator.http_address}/?run=default"
    ) as page:
        assert missing in page.read().decode()

    launcher("c", 4)
    launcher("a", 5)
    jobs = {job["id"]: job for job in json.loads(status("--json"))["torchrun"]}
    assert jobs.keys() == {"my/job", "large"}
    assert [(node["state"], node["launcher"]) for node in jobs["my/job"]["nodes"]] == [
        ("alive", "a, pid 5"),
        ("alive", "b, pid 3"),
        ("alive", "c, pid 4"),
    ]
