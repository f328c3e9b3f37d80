"""The status page in a real browser, and the metrics under Prometheus's own checker."""

import subprocess

import grpc

import eagerly as eg
from eagerly_protos import stock_tensorflow_pb2 as tf
from tests.servers.test_monitoring import get
from tests.support.waiting import eventually

SIZE = 1000


def test_promtool_passes_both_servers_metrics(keep, serve):
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0"))
    for server in (coordinator, serve(http="127.0.0.1:0", coordinator=coordinator.address)):
        subprocess.run(["promtool", "check", "metrics"], input=get(server, "/metrics"), text=True, check=True)


def test_a_thousand_members_in_chromium(keep, tmp_path):
    """Its screenshot is the picture in the docs."""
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
    others, late = [it for it in tasks[400:480] if it.index != 417], range(448, 456)
    waits = [
        call("Barrier", tf.Barrier(name=name, task=it, tasks=others, timeout_ms=60_000))
        for it in others
        if it.index not in late
    ]
    eventually(lambda: "task:448-455 (alive but late)" in get(coordinator, "/"))
    browser = [
        *(
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            f"--user-data-dir={tmp_path}/profile",
            "--no-proxy-server",
        ),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *(
            "--window-size=1150,1000",
            f"--screenshot={tmp_path}/page.png",
            "--dump-dom",
            f"http://{coordinator.http_address}/",
        ),
    ]
    page = subprocess.run(browser, capture_output=True, text=True, timeout=50, check=True).stdout
    assert page.count('title="/job:worker/task:') == SIZE
    assert "&lt;img src=x" in page and "<img" not in page
    assert not any(it.done() for it in waits)
