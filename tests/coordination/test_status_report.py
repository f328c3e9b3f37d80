"""What the status page and `eagerly status` say. tests/slow/test_page.py checks the page in a browser."""

import html
import re
import socket
import subprocess
import unicodedata
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly_coordination.machine import status
from eagerly_coordination.monitoring import markup, overview, page, site, tables
from eagerly_coordination.monitoring.commands import Commands
from eagerly_coordination.monitoring.text import Name, for_terminal
from tests.coordination.staging import arrive, await_waiters, status_of, task
from tests.servers.test_monitoring import get
from tests.support.waiting import Background, eventually

names = st.text(st.sampled_from("a -'\\$!<\n\t\x1b\u00a0\u200d\u202e\u3000\u3164é学"), min_size=1, max_size=6)


@pytest.fixture
def coordinator():
    with eg.Coordinator(http="127.0.0.1:0") as started:
        yield started


def page_text(coordinator, query="?run=default"):
    """Return the text of a view, with each cell of a table followed by " | "."""
    return html.unescape(re.sub("<[^>]*>", "", get(coordinator, f"/{query}").replace("</td>", " | ")))


def hold(agent, name):
    with agent.lock(name):
        pass


def test_waiting_times_and_a_locks_age_continue_across_a_restart(durable):
    holder, waiter, late = (durable.join(index) for index in range(3))

    def times():
        run = status_of(late)
        waits = [wait.waited for wait in (*run.barriers, *run.gets)]
        return [*waits, *run.locks[0].waited, run.locks[0].held]

    with holder.lock("lock"):
        calls = [arrive(holder, "step", tasks=[task(0), task(2)]), Background(waiter.get, "key", None)]
        calls.append(Background(hold, waiter, "lock"))
        eventually(lambda: len(times()) == 4 and min(times()) > 0.5)
        durable.restart()
        eventually(lambda: len(times()) == 4)
        assert min(times()) > 0.5
    late.barrier("step", tasks=[task(0), task(2)])
    late.insert("key", "")
    assert [call.exception() for call in calls] == [None] * 3


def test_the_page_and_the_command_show_locks_queues_preemption_and_the_first_failure(coordinator, join, processes):
    agents = [join(index, jobs={"worker": 26}) for index in range(25)]
    agents[3].report_error("the root cause\non two lines")
    for agent in agents[4:]:
        agent.report_error("a consequence")
    holder, process = join(), rf"{re.escape(socket.gethostname())}, pid \d+"
    holder.insert("only", "")
    for item in range(3):
        holder.queue("shards").put(str(item))
    agents[0].should_stop(1)
    agents[1].preempt()
    with holder.lock("saving"), agents[0].queue("shards").take():
        for position, index in enumerate([2, 0, 1], start=1):
            Background(hold, agents[index], "saving")
            await_waiters(holder, "saving", position)
        printed = processes.eagerly("status", "--coordinator", coordinator.address).stdout.decode()
        shown = page_text(coordinator)
    for pattern in [
        r"3 of 26 members alive, 1 key(?!s)",
        rf"First failure, \d+ s ago: {task(3)} failed.*: the root cause\n *on two lines",
        r"Dead or failed: /job:worker/task:3-24",
        rf"Preemption: {task(1)} got a notice",
        rf"saving[ |]+agent \w+[ |]+\d+[ |]+\d+ s[ |]+{process}[ |]+1\. {task(2)} \(\d+ s\)\s+2\. {task(0)} .*\s+3\. ",
        rf"shards[ |]+2[ |]+1[ |]+{task(0)} \(\d+ s\)",
        rf"{task(0)}[ |]+alive.*{process}",
        r"Only the latest 20 deaths",
        r"Showing 10 of \d+ events",
    ]:
        assert re.search(pattern, printed), printed
        assert re.search(pattern, shown), shown


def test_every_cut_list_says_so_and_keeps_what_is_troubled(coordinator, join, serve, monkeypatch):
    for module, limit in [
        (status, "MAX_ROWS"),
        (site, "MAX_WORKERS_ASKED"),
        (tables, "MAX_ROWS"),
        (page, "MAX_CELLS"),
        (page, "PAGE_ROWS"),
    ]:
        monkeypatch.setattr(module, limit, 2)
    for index in range(3):
        serve(index, job="ps", coordinator=coordinator.address)
        join(run=f"a{index}").insert("key", "")
    join(0).report_error("out of memory")
    agent = join()
    with agent.lock("a"), agent.lock("b"), agent.lock("contended"):
        Background(hold, join(), "contended")
        await_waiters(agent, "contended")
        shown = page_text(coordinator)
    for expected in [
        "2 of 3 locks",
        "2 of 3 workers",
        "2 of 4 tasks",
        "3 of the 4 members are grouped",
        "contended | ",
    ]:
        assert expected in shown
    assert re.search(rf"Members.*?{task(0)} \| +failed .* pid .*?out of memory", shown)
    assert re.search(r"default \| .*1 failed.*a0 \| .*Showing runs 1 to 2 of 4", page_text(coordinator, ""))
    for number, shown_runs in [("2", "3 to 4"), ("999", "3 to 4"), ("0", "1 to 2"), ("-1", "1 to 2"), ("x", "1 to 2")]:
        assert f"Showing runs {shown_runs} of 4" in page_text(coordinator, f"?page={number}")


def test_a_long_wait_is_trouble_but_an_idle_consumer_is_not(coordinator, join, monkeypatch):
    monkeypatch.setattr(overview, "LONG_WAIT_S", 0)
    consumer, key = join(0, run="consumer"), "می\u200cروم"
    Background(consumer.queue("work").take().__enter__)
    eventually(lambda: status_of(consumer).queues)
    Background(join(run="stuck").get, key)
    eventually(lambda: "2 runs, 1 in trouble" in page_text(coordinator, ""))
    assert re.search(rf"stuck \| .*waiting for the key '{key}'.*consumer \| +in use", page_text(coordinator, ""))


def test_the_policy_allows_only_the_coordinators_own_script(coordinator):
    with urllib.request.urlopen(f"http://{coordinator.http_address}/status.js", timeout=30) as response:
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self';" in policy and "unsafe" not in policy


@given(names, names)
def test_different_names_look_different_and_none_has_a_control_character(first, second):
    shown = [markup.text(Name(name)) for name in (first, second)]
    assert (shown[0] == shown[1]) == (first == second)
    for text in (shown[0], for_terminal(Name(first))):
        assert not any(
            unicodedata.category(character) == "Cc" or character in "\u202e\u3164\u00a0" for character in text
        )


@given(st.lists(names, min_size=2, max_size=5))
def test_a_shell_reads_back_the_names_in_a_command(words):
    line = Commands("host:1", []).line("kv get", *words)
    printed = subprocess.check_output(["bash", "-c", f"eagerly() {{ printf '%s\\0' \"$@\"; }}; {line}"], timeout=30)
    separator = ["--"] if any(word.startswith("-") for word in words[1:]) else []
    expected = ["kv", "get", "--coordinator", "host:1", "--run", words[0], *separator, *words[1:]]
    assert printed.decode().split("\0")[:-1] == expected
