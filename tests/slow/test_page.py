"""The status page in a real browser, and the metrics under Prometheus's own checker.

Tests save screenshots in their temporary folders. docs/status-page.png is from the training run.
"""

import base64
import hashlib
import os
import shutil
import subprocess
import sysconfig

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import expect, sync_playwright

import eagerly as eg
from eagerly_protos import stock_tensorflow_pb2 as tf
from tests.coordination.staging import arrive, await_waiters, task
from tests.servers.test_monitoring import get
from tests.support.certificates import issue
from tests.support.etcd import Etcd
from tests.support.waiting import Background, eventually

SIZE = 1000
DESKTOP, PHONE = {"width": 1150, "height": 800}, {"width": 360, "height": 740}
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 9\n    step()\n  File "a.py", line 2\nOSError: full'
)

TRAINER = """
index = int(sys.argv[1])
with eg.Agent(task=f"/job:trainer/task:{index}") as agent, eg.connect(wait_for={"ps": 1}) as ctx:
    with eg.device("/job:ps/task:0"):
        weights = eg.Variable(eg.xp.zeros((2048, 1024)), name=f"weights/{index}/{agent.incarnation}")
    ctx.sync()
    print("trained")
    agent.get("start")
    if index == 0:
        with agent.lock("checkpoint"):
            agent.insert("saving", "")
            agent.get("checkpoint/uploaded")
    if index == 1:
        agent.get("saving")
        with agent.lock("checkpoint"):
            pass
    agent.barrier("epoch 12", tasks=[f"/job:trainer/task:{other}" for other in range(3)])
"""

# Returns the short words and numbers that are drawn on more than one line.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) {
    if (walker.currentNode.parentElement.closest(".command")) continue;
    for (const word of walker.currentNode.data.matchAll(/[\\w,.]+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      const lines = new Set([...range.getClientRects()].map((box) => box.top));
      if (word[0].length < 28 && lines.size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("tls"), "127.0.0.1")


@pytest.fixture(scope="module")
def browser(tls):
    """Yield a Chromium that can reach only loopback, and that trusts the key of the `tls` fixture."""
    key = x509.load_pem_x509_certificate(tls.cert.read_bytes()).public_key()
    fingerprint = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    flags = [
        *("--no-proxy-server", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        f"--ignore-certificate-errors-spki-list={base64.b64encode(fingerprint).decode()}",
    ]
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium."
    with sync_playwright() as playwright:
        # Chromium cannot use its sandbox as root.
        yield playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="module")
def shared_page(browser):
    """Return a tab whose timers run only when a test calls `refresh`, so that no test sleeps."""
    page = browser.new_page()
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    return page


@pytest.fixture
def page(shared_page):
    """Yield the shared tab, and then check that no script failed and that nothing broke the security policy."""
    shared_page.set_viewport_size(DESKTOP)
    yield shared_page
    violations = [message.text for message in shared_page.console_messages() if "Security Policy" in message.text]
    assert (shared_page.page_errors(), violations) == ([], [])


@pytest.fixture
def coordinator(keep):
    return keep(eg.Coordinator(http="127.0.0.1:0"))


def visit(page, coordinator, query=""):
    page.goto(f"http://{coordinator.http_address}/{query}")


def refresh(page, until):
    """Fire the page's timer until the page has this text."""
    eventually(lambda: page.clock.run_for(2000) or until in page.inner_text("body"))


def rows(page, title=None):
    """Return the text of each cell of the page's table that has this title, or of its only table."""
    scope = page if title is None else page.locator("section", has=page.get_by_role("heading", name=title, exact=True))
    return scope.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(td => td.textContent))")


def check_layouts(page, path):
    """Check that the page fits a desktop and a phone without breaking words, and save a screenshot of each."""
    for name, size in [("phone", PHONE), ("desktop", DESKTOP)]:
        page.set_viewport_size(size)
        page.screenshot(path=f"{path}-{name}.png", full_page=True)
        overflows = "[document.documentElement, ...document.querySelectorAll('.scroller')]"
        assert not page.evaluate(f"{overflows}.some(box => box.scrollWidth > box.clientWidth)")
        assert page.evaluate(BROKEN_WORDS) == []


def run_in_shell(command):
    return subprocess.run(["bash", "-c", command], capture_output=True, timeout=60, check=True).stdout


@pytest.fixture
def eagerly_on_path(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def test_promtool_passes_both_servers_metrics(coordinator, serve):
    for server in (coordinator, serve(http="127.0.0.1:0", coordinator=coordinator.address)):
        subprocess.run(["promtool", "check", "metrics"], input=get(server, "/metrics"), text=True, check=True)


@pytest.mark.usefixtures("eagerly_on_path")
def test_the_empty_pages_command_makes_a_run_and_a_death_ranks_its_run_first(page, coordinator, join, tmp_path):
    visit(page, coordinator)
    expect(page.locator("main")).to_contain_text(f"listens on {coordinator.address}")
    check_layouts(page, tmp_path / "empty")
    run_in_shell(page.locator(".command").first.inner_text())
    healthy, failing = join(0, run="healthy"), join(0, run="training & more")
    Background(join(run="mistyped").get, "config")
    refresh(page, until="4 runs, none in trouble")
    page.get_by_role("link", name="training & more").focus()

    failing.report_error("out of memory")
    refresh(page, until="1 in trouble")
    assert [row[0] for row in rows(page)] == ["training & more", "healthy", "mistyped", "default"]
    assert page.title() == "Runs (1 in trouble) - eagerly"
    check_layouts(page, tmp_path / "overview")
    page.keyboard.press("Enter")  # The link has kept the focus, although its row has moved.
    expect(page).to_have_title("training & more - eagerly")
    assert page.url.endswith("/?run=training%20%26%20more")
    healthy.report_error("another run's failure")
    join(1, run="training & more")
    refresh(page, until="1 of 2 members alive")
    assert "another run" not in page.inner_text("main")


def test_updates_keep_the_scroll_position_selection_focus_and_open_details(page, coordinator, join, tmp_path):
    agents = [join(index) for index in range(30)]
    agents[0].report_error(TRACEBACK)
    visit(page, coordinator, "?run=default")
    expect(page.locator(".failure").first).to_contain_text("OSError: full")
    assert "\\n" not in page.inner_text("main")
    check_layouts(page, tmp_path / "failure")
    summary, cell = page.locator("summary").first, page.get_by_role("cell", name=task(20), exact=True)
    summary.click()
    cell.evaluate("cell => { cell.scrollIntoView({block: 'center'}); getSelection().selectAllChildren(cell); }")
    top = cell.bounding_box()["y"]

    agents[1].report_error("a second failure, which adds rows above the selected one")
    arrive(agents[2], "step", tasks=[task(2), task(25)])
    refresh(page, until="Open barriers")
    assert cell.bounding_box()["y"] == pytest.approx(top, abs=1)
    assert page.evaluate("getSelection().toString()").strip() == task(20)
    expect(summary).to_be_focused()
    expect(page.locator("details").first).to_have_attribute("open", "")
    assert [row[:2] for row in rows(page, "Members")[:3]] == [
        [task(0), " failed"],
        [task(1), " failed"],
        [task(25), " late"],
    ]

    page.get_by_role("button", name="Pause").click()
    agents[3].insert("key", "")
    page.evaluate("() => { window.fetches = 0; const real = fetch; fetch = (...all) => (fetches++, real(...all)); }")
    page.clock.run_for(10_000)
    assert page.evaluate("fetches") == 0 and "Paused at" in page.inner_text("header")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".headline")).to_have_text("28 of 30 members alive, 1 key")


@pytest.mark.usefixtures("eagerly_on_path")
def test_keys_are_paged_and_odd_names_stay_distinct_and_harmless(page, coordinator, join, tmp_path):
    agent = join(run="it's mine")
    readable = ["می\u200cروم", "👩\u200d🔬", "学習\u3000率", "a b", "<img src=x onerror=alert(1)>"]
    spaced, hidden = ["a  b", "a b ", " a b"], ["a\u00a0b", "a\u202eb", "a\nb", "a\0b"]
    quoted = ["-it's $(echo x) `y` !z", "-\\'\x1b[2J\u202e é\n"]
    for key in [*readable, *spaced, *hidden, *quoted]:
        agent.insert(key, f"secret of {key}")
    visit(page, coordinator, "?run=it's mine&view=keys")
    check_layouts(page, tmp_path / "keys")
    assert "secret" not in page.content() and page.locator("img").count() == 0
    assert {row[0] for row in rows(page)} >= {*readable, *spaced, "a\\xa0b", "a\\u202eb", "a\\nb", "a\\x00b"}
    assert page.locator("td .space").count() == len(spaced)
    commands = [row[2] for row in rows(page) if row[0].startswith("-")]
    assert [run_in_shell(line).decode() for line in commands] == [f"secret of {key}" for key in sorted(quoted)]

    for index in range(250):
        agent.insert(f"shard/{index:03}", b"x" * 10 * index)
    page.get_by_label("Keys that start with").fill("shard/")
    refresh(page, until="of 264")  # What has been typed survives this update.
    page.keyboard.press("Enter")
    page.wait_for_url("**prefix=shard*")
    page.get_by_role("link", name="Last").click()
    expect(page.locator(".pager")).to_contain_text("Showing keys 201 to 250 of 250.")
    assert rows(page)[0][:2] == ["shard/200", "2.0 kB"]


def test_a_thousand_members(page, keep, tmp_path):
    options = {"stock_listen": "127.0.0.1:0", "stock_jobs": {"worker": SIZE}, "stock_run": "training"}
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0", **options))
    channel, name = keep(grpc.insecure_channel(coordinator.stock_address)), "step <img src=x onerror=alert(1)>"

    def call(method, request):
        stub = channel.unary_unary(f"/tensorflow.CoordinationService/{method}", type(request).SerializeToString)
        return stub.future(request)

    tasks = [tf.Task(job="worker", index=index) for index in range(SIZE)]
    for member in tasks[:-8]:
        call("RegisterTask", tf.Register(task=member, incarnation=member.index)).result()
    call("ReportErrorToService", tf.Report(task=tasks[417], code=8, message="out of memory")).result()
    participants, late = [member for member in tasks[400:480] if member.index != 417], range(448, 456)
    waits = [
        call("Barrier", tf.Barrier(name=name, task=member, tasks=participants, timeout_ms=60_000))
        for member in participants
        if member.index not in late
    ]
    eventually(lambda: "task:448-455 (alive but late)" in get(coordinator, "/?run=training"))
    visit(page, coordinator, "?run=training")
    check_layouts(page, tmp_path / "large")
    assert (page.locator(".tasks i").count(), page.locator("img").count()) == (SIZE, 0)
    assert page.inner_text(".headline").startswith("991 of 1,000 members alive")
    members = rows(page, "Members")
    assert [row[0] for row in members[:9]] == list(map(task, [417, *late])) and "out of memory" in members[0][-1]
    assert not any(wait.done() for wait in waits)
    page.get_by_role("link", name="List every member").click()
    expect(page.locator(".pager")).to_contain_text("Showing members 1 to 100 of 992.")


def test_a_training_run_of_real_processes(page, processes, tmp_path):
    """One trainer is killed and restarted. Another holds a lock while it waits for a key, which blocks the rest."""
    coordinator = processes.server(
        "coordinator", "--listen", "127.0.0.1:0", "--state", "memory", "--http", "127.0.0.1:0"
    )
    page.goto(coordinator.expect(r"The status page is at (\S+)")[1] + "?run=training")
    expect(page.locator("main")).to_contain_text("There is no such run")
    env = {"EAGERLY_COORDINATOR": coordinator.address, "EAGERLY_RUN": "training"}
    processes.server("worker", "--job", "ps", "--task", "0", "--memory-limit", "2GB", **env)
    trainers = [processes.script(TRAINER, index, **env) for index in range(3)]
    for trainer in trainers:
        trainer.expect("trained")
    trainers[2].kill()
    with eg.Agent(coordinator.address, run="training") as agent:
        eventually(lambda: agent.members()["/job:trainer/task:2"].state == "dead")
        processes.script(TRAINER, 2, **env).expect("trained")
        agent.insert("start", "now")
        for name in ("checkpoint", "checkpoint/uploaded", "epoch 12"):
            await_waiters(agent, name)
        holder = agent.members()["/job:trainer/task:0"]
    refresh(page, until="Open barriers")
    check_layouts(page, tmp_path / "training")
    page.set_viewport_size({**DESKTOP, "height": 945})
    page.screenshot(path=tmp_path / "status-page.png")
    failure, barrier, lock, key = page.locator(".findings li").all_inner_texts()
    assert "First failure" in failure and "/job:trainer/task:2 died" in failure
    assert "/job:trainer/task:1 (waiting for the lock 'checkpoint')" in barrier
    assert f"{holder.host} (pid {holder.pid}), which is waiting for the key 'checkpoint/uploaded'" in lock
    assert key.startswith("Nobody has inserted the key checkpoint/uploaded")
    assert rows(page, "Workers")[0][-1].endswith("of 2.0 GB")


def test_under_tls_with_a_token_an_outage_is_announced(page, keep, tls, tmp_path):
    security = {"token": "secret", "tls": eg.TLS(tls.ca, tls.cert, tls.key, client_auth=False)}
    coordinator = keep(eg.Coordinator(http="127.0.0.1:0", state=tmp_path / "state.db", **security))
    page.goto(f"https://anybody:secret@{coordinator.http_address}/")
    expect(page.locator("main")).to_contain_text("set EAGERLY_TOKEN, EAGERLY_TLS_CA.")
    eg.Agent(coordinator.address, task=task(0), **security).close()
    refresh(page, until="1 run, none in trouble")
    assert "secret" not in page.inner_text("body")

    coordinator.stop()
    refresh(page, until="The coordinator is not answering")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert rows(page)[0][0] == "default"
    check_layouts(page, tmp_path / "outage")
    coordinator.start()
    eg.Agent(coordinator.address, task=task(0), run="later", **security).close()
    refresh(page, until="2 runs")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_etcd_standby_says_so_and_shows_the_run_when_it_takes_over(page, processes, keep):
    state = Etcd(processes, 1).url("page")
    leader = keep(eg.Coordinator(http="127.0.0.1:0", state=state))
    with eg.Agent(leader.address) as agent:
        agent.insert("key", "value")
    standby = keep(eg.Coordinator(http="127.0.0.1:0", state=state))
    visit(page, standby, "?run=default")
    expect(page).to_have_title("Standing by - eagerly")
    leader.stop()
    refresh(page, until="1 key")
    assert page.title() == "default - eagerly"
