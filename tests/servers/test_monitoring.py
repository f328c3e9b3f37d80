import base64
import json
import logging
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

import eagerly as eg
from eagerly import xp
from tests.coordination.staging import arrive, await_waiters, task
from tests.support.arrays import LOCAL, W0, W1, M, cluster_of
from tests.support.certificates import issue
from tests.support.waiting import Background, eventually

HOSTILE = '<script>alert("x")</script>\x1b[2J'


def get(server, path, scheme="http", context=None, **headers):
    request = urllib.request.Request(f"{scheme}://{server.http_address}{path}", headers=headers)
    with urllib.request.urlopen(request, timeout=30, context=context) as response:
        return response.read().decode()


def metrics(server):
    families = text_string_to_metric_families(get(server, "/metrics"))
    return {
        " ".join([sample.name.split("_", 2)[-1], *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_coordinator_exports_correct_counters_gauges_and_histograms(keep, tmp_path):
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0", state=tmp_path / "state.db"))
    agent = keep(eg.Agent(coordinator.address, task=task(0)))
    for more, total in [(1, 1), (5, 6)]:
        for _ in range(more):
            agent.insert(f"key/{agent.increment('n')}", "")
        found = metrics(coordinator)
        assert (found["requests_total increment"], found["keys"], found["members alive"]) == (total, total + 1, 1)
    assert found["commit_seconds_count"] == found["commit_seconds_bucket +Inf"] >= 12
    with pytest.raises(TimeoutError):
        agent.get("absent", 0.2)
    found = metrics(coordinator)
    assert found["wait_seconds_sum get"] > 0.15 and (found["wait_seconds_count get"], found["open_waits get"]) == (1, 0)
    assert [found[f"wait_seconds_bucket get {bound}"] for bound in ("0.1024", "26.2144")] == [0, 1]
    assert not any("key/" in name or "default" in name for name in found)


def test_histograms_keep_their_released_bucket_labels(keep, serve):
    released = [*(f"{0.0001 * 4**power:g}" for power in range(13)), "+Inf"]
    coordinator, worker = keep(eg.Coordinator(http="127.0.0.1:0")), serve(http="127.0.0.1:0")
    for server, prefix in [
        (coordinator, "commit_seconds_bucket "),
        (coordinator, "wait_seconds_bucket barrier "),
        (worker, "batch_seconds_bucket "),
    ]:
        assert [name.removeprefix(prefix) for name in metrics(server) if name.startswith(prefix)] == released


def test_servers_without_http_do_not_load_the_metrics_library():
    program = """
import sys
import eagerly as eg
with eg.Coordinator() as coordinator:
    server_def = eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker")
    with eg.Server(server_def, coordinator=coordinator.address):
        print("prometheus_client" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "False\n"


def test_a_workers_counters_outlive_its_contexts_and_are_separate_for_each_server(serve):
    worker, idle = serve(http="127.0.0.1:0"), serve(1, http="127.0.0.1:0")
    for rounds in (1, 2):
        with eg.connect(cluster_of(worker)):
            held = xp.asarray(M, device=W0) + 1
            held.numpy()
            found = metrics(worker)
            assert (found["contexts"], found["memory_bytes tensors"], found["ops_total"]) == (1, 16, rounds)
        eventually(lambda: metrics(worker)["contexts"] == 0)
        found = metrics(worker)
        assert [found[f"transferred_bytes_total {direction}"] for direction in ("sent", "received")] == [
            16 * rounds
        ] * 2
    assert (found["batch_seconds_count"] > 0, metrics(idle)["ops_total"], get(idle, "/healthz")) == (
        True,
        0,
        "serving\n",
    )
    idle.stop()
    with pytest.raises(OSError):
        get(idle, "/healthz")


def test_views_and_named_variables_count_once_in_a_workers_memory(serve, coordinator, processes):
    worker = serve(http="127.0.0.1:0", coordinator=coordinator.address)
    with eg.connect(coordinator.address) as ctx, eg.device(W0):
        whole = xp.ones(1000, dtype=xp.float64)
        halves = [whole[:500], whole[500:], xp.reshape(whole, (10, 100))]
        variable = eg.Variable(xp.ones(100, dtype=xp.float64), name="weights")
        read = variable[:50]
        assert [float(xp.sum(part)) for part in (*halves, read)] == [500, 500, 1000, 50]
        assert ctx.stats()[W0].bytes == 8800
        found = metrics(worker)
        assert (found["memory_bytes tensors"], found["memory_bytes variables"]) == (8000, 800)
        status = json.loads(processes.eagerly("status", "--json", "--coordinator", coordinator.address).stdout)
        assert status["workers"][0]["bytes"] == 8800


def test_every_route_except_health_needs_the_token_and_any_required_client_certificate(keep, tmp_path):
    tls = issue(tmp_path, "127.0.0.1")
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0", token="secret", tls=tls))
    anonymous, known = (ssl.create_default_context(cafile=tls.ca) for _ in range(2))
    known.load_cert_chain(tls.cert, tls.key)
    assert get(coordinator, "/healthz", "https", anonymous) == "leading\n"
    for path in ("/", "/?run=default&view=keys", "/metrics"):
        for authorization in ("Bearer secret", f"Basic {base64.b64encode(b'anybody:secret').decode()}"):
            assert "eagerly" in get(coordinator, path, "https", known, Authorization=authorization)
        for context, authorization in [
            (known, ""),
            (known, "Bearer wrong"),
            (known, "Basic !"),
            (anonymous, "Bearer secret"),
        ]:
            with pytest.raises(urllib.error.HTTPError, match="401"):
                get(coordinator, path, "https", context, Authorization=authorization)
    with pytest.raises(ValueError, match="beyond loopback"):
        eg.Coordinator(http="0.0.0.0:0")


def test_the_page_names_missing_tasks_shows_no_values_and_escapes_names(keep, processes, caplog):
    caplog.set_level(logging.INFO, "eagerly")
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0"))
    assert "no runs yet" in get(coordinator, "/")
    first, second = (
        keep(eg.Agent(coordinator.address, run=HOSTILE, task=task(index), jobs={"worker": 3})) for index in (0, 1)
    )
    first.insert("password", "hunter2")
    waits = arrive(first, HOSTILE), Background(second.get, HOSTILE.replace("/", ""))
    await_waiters(first, HOSTILE.replace("/", ""))
    page = get(coordinator, f"/?run={quote(HOSTILE)}")
    table = processes.eagerly("status", "--coordinator", coordinator.address, "--run", HOSTILE).stdout.decode()
    assert "/job:worker/task:2 (never registered)" in page and "/job:worker/task:2 (never registered)" in table
    assert "&lt;script&gt;" in page and "<script>alert" in table
    assert not any(text in page for text in ("<script>", "hunter2", "\x1b", "http:", "https:")) and "\x1b" not in table
    second.report_error(HOSTILE + "\nforged line")
    assert all(wait.exception() for wait in waits)
    assert "task:1 is gone (failed: <script>" in caplog.text
    assert all(record.getMessage().isprintable() for record in caplog.records)


def test_a_profile_has_each_tasks_ops_and_transfers_in_order(ctx, tmp_path):
    x = xp.ones((300, 300), device=W0)
    with ctx.profile(tmp_path / "new" / "trace.json"):
        eg.function(lambda x: xp.exp((x @ x).to_device(W1) * 0))(x).to_device(LOCAL)
    x @ x
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    tasks = {
        event["pid"]: event["args"]["name"].split(" at ")[0] for event in events if event["name"] == "process_name"
    }
    spans = {(tasks[event["pid"]], event["name"]): event for event in events if event["ph"] == "X"}
    assert sum(event["name"] == "matmul" for event in events) == 1
    assert "x @ x" in spans[W0, "matmul"]["args"]["line"]
    assert 0 <= spans[W0, "matmul"]["ts"] < spans[W1, "exp"]["ts"]
    assert spans[W1, "receive"]["args"]["bytes"] == spans["the local task", "receive"]["args"]["bytes"] == 720_000
    starts, ends = ({event["id"] for event in events if event["ph"] == phase} for phase in "sf")
    assert starts == ends and len(starts) == 2


def test_a_profile_does_not_nest_or_delay_an_error_and_names_missing_tasks(serve, coordinator, tmp_path):
    stuck, lost = serve(0, coordinator=coordinator.address), serve(1)
    with pytest.raises(TimeoutError), eg.connect(cluster_of(stuck, lost)) as ctx, ctx.profile(tmp_path / "trace.json"):
        with pytest.raises(eg.errors.FailedPreconditionError, match="already"), ctx.profile(tmp_path / "inner.json"):
            pass
        lost.stop()
        eventually(lambda: not ctx.is_alive(W1))
        with eg.device(W0):
            eg.keys.get("never", (), xp.float32).numpy(timeout=0.01)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["the local task", f"{W0} at {stuck.address} (still busy)", f"{W1} at {lost.address} (lost)"]


def test_the_page_keeps_an_event_that_a_later_one_has_undone(keep):
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0"))
    eg.Agent(coordinator.address, task=task(0)).close()
    eg.Agent(coordinator.address, task=task(7), run="other").close()
    keep(eg.Agent(coordinator.address, task=task(0)))
    page = get(coordinator, "/?run=default")
    assert page.index("joined as incarnation 2") < page.index("task:0 left") < page.index("joined as incarnation 1")
    assert "task:7" not in page
