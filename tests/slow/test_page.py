"""The status page in a real browser, and the metrics under Prometheus's own checker."""

import os
import subprocess

import grpc

import eagerly as eg
from eagerly_protos import stock_tensorflow_pb2 as tf
from tests.servers.test_monitoring import get
from tests.support.waiting import eventually

SIZE = 1000

TRAINER = """
index = int(sys.argv[1])
with eg.Agent(task=f"/job:trainer/task:{index}") as agent, eg.connect(wait_for={"ps": 1}) as ctx:
    with eg.device("/job:ps/task:0"):
        weights = eg.Variable(eg.xp.zeros((2048, 1024)), name=f"weights/{index}/{agent.incarnation}")
        gradient = eg.random.normal((2048, 1024), seed=index)
        weights.assign_sub(0.1 * gradient)
    ctx.sync()
    print("trained")
    agent.get("start")
    if index == 0:
        with agent.lock("checkpoint"):
            agent.get("checkpoint/uploaded")
    agent.barrier("epoch 12", tasks=[f"/job:trainer/task:{other}" for other in range(4)])
"""


def render(http_address, folder):
    """Load the status page in Chromium, save a screenshot as page.png in the folder, and return the DOM."""
    browser = [
        *("chromium", "--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={folder}/profile"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium cannot use its sandbox as root.
        *("--no-proxy-server", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *("--window-size=1150,1250", f"--screenshot={folder}/page.png", "--dump-dom", f"http://{http_address}/"),
    ]
    return subprocess.run(browser, capture_output=True, text=True, timeout=50, check=True).stdout


def test_promtool_passes_both_servers_metrics(keep, serve):
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0"))
    for server in (coordinator, serve(http="127.0.0.1:0", coordinator=coordinator.address)):
        subprocess.run(["promtool", "check", "metrics"], input=get(server, "/metrics"), text=True, check=True)


def test_a_thousand_members_in_chromium(keep, tmp_path):
    coordinator = keep(
        eg.Coordinator(
            http="127.0.0.1:0", stock_listen="127.0.0.1:0", stock_jobs={"worker": SIZE}, stock_run="training"
        )
    )
    channel, name = (
        keep(grpc.insecure_channel(coordinator.stock_address)),
        "step 4200 <img src=x onerror=document.write(1)>",
    )

    def call(method, request):
        return channel.unary_unary(f"/tensorflow.CoordinationService/{method}", type(request).SerializeToString).future(
            request
        )

    tasks = [tf.Task(job="worker", index=index) for index in range(SIZE)]
    for task in tasks[:-8]:
        call("RegisterTask", tf.Register(task=task, incarnation=task.index)).result()
    call("ReportErrorToService", tf.Report(task=tasks[417], code=8, message="out of memory")).result()
    participants, late = [task for task in tasks[400:480] if task.index != 417], range(448, 456)
    waits = [
        call("Barrier", tf.Barrier(name=name, task=task, tasks=participants, timeout_ms=60_000))
        for task in participants
        if task.index not in late
    ]
    eventually(lambda: "task:448-455 (alive but late)" in get(coordinator, "/"))
    page = render(coordinator.http_address, tmp_path)
    assert page.count('title="/job:worker/task:') == SIZE
    assert "&lt;img src=x" in page and "<img" not in page
    assert not any(wait.done() for wait in waits)


def test_a_training_run_of_real_processes_in_chromium(processes, tmp_path):
    """One trainer is killed and restarted, and another is late for a barrier. docs/status-page.png shows this."""
    coordinator = processes.server(
        "coordinator", "--listen", "127.0.0.1:0", "--state", "memory", "--http", "127.0.0.1:0"
    )
    coordinator.http_address = coordinator.expect(r"HTTP on (\S+)")[1]
    env = {"EAGERLY_COORDINATOR": coordinator.address, "EAGERLY_RUN": "training"}
    processes.server("worker", "--job", "ps", "--task", "0", "--memory-limit", "2GB", **env)
    trainers = [processes.script(TRAINER, index, **env) for index in range(4)]
    for trainer in trainers:
        trainer.expect("trained")
    trainers[2].kill()
    eventually(lambda: "Recent deaths" in get(coordinator, "/"))
    processes.script(TRAINER, 2, **env).expect("trained")
    assert processes.eagerly("kv", "put", "start", "now", **env).returncode == 0
    expected = ["/job:trainer/task:0 (waiting for", "checkpoint/uploaded", "/job:trainer/task:1-3"]
    eventually(lambda: all(text in get(coordinator, "/") for text in expected))

    page = render(coordinator.http_address, tmp_path)
    assert [text for text in expected if text not in page] == []
    assert page.count('title="/job:') == 5
