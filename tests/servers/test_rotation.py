"""Rotating tokens and certificates under running servers."""

import logging
import os
import random
import secrets
import signal
import ssl
import sys
import urllib.error
from datetime import UTC, datetime

import pytest
import trustme

import eagerly as eg
from eagerly import errors, xp
from eagerly_coordination.agent.joining import connection_of
from eagerly_core.transport import authentication
from tests.support.certificates import issue
from tests.support.metrics import http_status
from tests.support.processes import EAGERLY
from tests.support.relay import Relay
from tests.support.waiting import Background, eventually

HOST = "127.0.0.1"
W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
OLD, NEW = "old-" + "a" * 20, "new-" + "b" * 20


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch, caplog):
    monkeypatch.setattr(authentication, "RELOAD_EVERY_S", 0.02)
    caplog.set_level(logging.INFO, "eagerly")


class Secret:
    """A folder whose files change together by the swap of a symbolic link, as a Kubernetes secret's do."""

    def __init__(self, folder, **files):
        self.folder, self._files = folder, {}
        self.update(**files)
        for name in files:
            (folder / name).symlink_to(f"..data/{name}")

    def update(self, **files):
        self._files |= files
        version = self.folder / secrets.token_hex(4)
        version.mkdir(parents=True)
        for name, data in self._files.items():
            (version / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        (self.folder / "..new").symlink_to(version.name)
        os.replace(self.folder / "..new", self.folder / "..data")


def signed(authority, **options):
    issued = authority.issue_cert(HOST, **options)
    return {"cert": issued.cert_chain_pems[0].bytes(), "key": issued.private_key_pem.bytes()}


def copy_between_workers():
    with eg.device(W0):
        x = xp.arange(3) + 1
    with eg.device(W1):
        return x * 2


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("direct", [True, False])
def test_a_cluster_survives_the_rotation_of_its_token(direct, tmp_path, keep, serve, caplog):
    secret = Secret(tmp_path, token=OLD)
    settings = {"token": tmp_path / "token", "direct": direct}
    coordinator = keep(eg.Coordinator(http=f"{HOST}:0", **settings))
    workers = [serve(index, coordinator=coordinator.address, http=f"{HOST}:0", **settings) for index in (0, 1)]
    member = keep(eg.Agent(coordinator.address, task="/job:chief/task:0", **settings))
    outsider = keep(eg.Agent(coordinator.address, token=OLD, direct=direct))
    member.insert("mine", "1", ephemeral=True)
    waiting = Background(member.get, "later")
    with eg.connect(coordinator.address, **settings):
        before = copy_between_workers()
        assert before.tolist() == [2, 4, 6]

        secret.update(token=f"{OLD}\n{NEW}\n")
        assert {http_status(server, token) for server in (coordinator, *workers) for token in (OLD, NEW)} == {200}
        secret.update(token=NEW)
        eventually(lambda: caplog.text.count("whose token was withdrawn") >= 3)
        with pytest.raises(errors.UnauthenticatedError):
            outsider.get("never")

        assert (before + copy_between_workers()).tolist() == [4, 8, 12]
    member.insert("later", member.get("mine"))
    assert waiting.result() == b"1"
    assert [(each.state, each.incarnation) for each in member.members().values()] == [("alive", 1)] * 3
    assert {http_status(server, OLD) for server in (coordinator, *workers)} == {401}
    assert OLD not in caplog.text
    assert NEW not in caplog.text


def test_a_member_whose_file_is_updated_late_stays_a_member(tmp_path, keep):
    server, client = Secret(tmp_path / "server", token=OLD), Secret(tmp_path / "client", token=OLD)
    coordinator = keep(eg.Coordinator(token=server.folder / "token", heartbeat_timeout=1))
    member = keep(eg.Agent(coordinator.address, task=W0, token=client.folder / "token", timeout=0.8))
    server.update(token=NEW)

    def is_shut_out():
        try:
            member.try_get("key")
        except errors.UnavailableError as error:  # By now, the usual grace period of 0.5 s has passed.
            return "no longer accepts any token" in str(error)

    eventually(is_shut_out)
    client.update(token=f"{OLD}\n{NEW}\n")  # The first token is refused, so the agent tries the second.
    with eg.Agent(coordinator.address, token=NEW) as observer:
        observer.insert("key", "1")
        assert eventually(lambda: not is_shut_out())
        assert (member.get("key"), observer.members()[W0].state) == (b"1", "alive")


def test_an_unusable_token_file_keeps_the_previous_tokens_and_is_logged_once(tmp_path, keep, caplog):
    secret, path = Secret(tmp_path, token=OLD), tmp_path / "token"
    coordinator = keep(eg.Coordinator(token=path, http=f"{HOST}:0"))
    relay = keep(Relay(coordinator.address))
    many = "\n".join(f"token{number}" for number in range(17))
    faults = {"": "is empty", NEW[:5]: "half written", "two words\n": "Line 1", many: "limit", None: "Cannot read"}
    with eg.Agent(relay.address, token=path) as agent:
        for text, cause in faults.items():
            caplog.clear()
            (tmp_path / "..data/token").unlink() if text is None else secret.update(token=text)
            assert [http_status(coordinator, token) for token in (OLD, "", NEW[:5], "token0")] == [200, 401, 401, 401]
            assert [cause in line for line in warnings(caplog)] == [True]
            relay.cut()
            assert agent.try_get("key") is None
    secret.update(token="short\n")
    assert (http_status(coordinator, "short"), http_status(coordinator, OLD)) == (200, 401)


def test_no_prefix_of_a_token_file_makes_a_partial_token_valid(tmp_path, keep):
    generator = random.Random(0)
    tokens = [generator.randbytes(4).hex()]
    secret = Secret(tmp_path, token=tokens[0])
    coordinator = keep(eg.Coordinator(token=tmp_path / "token", http=f"{HOST}:0"))
    for _ in range(3):
        tokens = generator.sample([generator.choice(tokens), generator.randbytes(4).hex()], 2)
        text = generator.choice(["\n", "\r\n"]).join(tokens)
        for length in range(len(text) + 1):
            secret.update(token=text[:length])
            last = (text[:length].split() or [""])[-1]
            assert http_status(coordinator, last) == (200 if last in tokens else 401)


def test_token_files_as_people_save_them(tmp_path, keep, monkeypatch):
    coordinator, path = keep(eg.Coordinator(token=NEW)), tmp_path / "token"
    for text in (NEW, f"\ufeff{NEW}\r\n", f"\n  {NEW}\t\n\n", f"{OLD}\r{NEW}\r"):
        path.write_bytes(text.encode())
        eg.Agent(coordinator.address, token=path).close()
    monkeypatch.setenv("EAGERLY_TOKEN", OLD)
    monkeypatch.setenv("EAGERLY_TOKEN_FILE", str(path))
    eg.Agent(coordinator.address).close()
    path.write_text(NEW, "utf-16")
    with pytest.raises(errors.InvalidArgumentError, match="UTF-16"):
        eg.Agent(coordinator.address, token=path)
    with pytest.raises(TypeError, match=r"pathlib\.Path"):
        eg.Agent(coordinator.address, token=NEW.encode())


def test_a_pipe_is_read_only_once(tmp_path, keep, caplog):
    os.mkfifo(pipe := tmp_path / "pipe")
    Background(pipe.write_text, OLD)
    coordinator = keep(eg.Coordinator(token=pipe, http=f"{HOST}:0"))
    assert (http_status(coordinator, NEW), http_status(coordinator, OLD), warnings(caplog)) == (401, 200, [])


@pytest.mark.parametrize("direct", [True, False])
def test_a_cluster_survives_the_rotation_of_its_ca(direct, tmp_path, keep, serve, caplog):
    caplog.set_level(logging.DEBUG, "eagerly")
    old_ca, new_ca = trustme.CA(), trustme.CA()
    old, new = issue(tmp_path / "old", HOST, authority=old_ca), issue(tmp_path / "new", HOST, authority=new_ca)
    secret = Secret(tmp_path, ca=old.ca.read_bytes(), **signed(old_ca))
    settings = {"tls": eg.TLS(tmp_path / "ca", tmp_path / "cert", tmp_path / "key"), "direct": direct}
    coordinator = keep(eg.Coordinator(http=f"{HOST}:0", **settings))
    workers = [serve(index, coordinator=coordinator.address, http=f"{HOST}:0", **settings) for index in (0, 1)]
    relay = keep(Relay(coordinator.address))
    member = keep(eg.Agent(relay.address, task="/job:chief/task:0", **settings))
    keep(eg.Agent(coordinator.address, **settings))  # Later agents must not share this one's outdated channel.

    both = old.ca.read_bytes() + new.ca.read_bytes()
    for step in ({"ca": both}, signed(new_ca), {"ca": new.ca.read_bytes()}):
        secret.update(**step)
        for server in (coordinator, *workers):
            server.reload_credentials()
        relay.cut()
        assert [(each.state, each.incarnation) for each in member.members().values()] == [("alive", 1)] * 3

    with eg.connect(coordinator.address, **settings):
        assert copy_between_workers().tolist() == [2, 4, 6]
    assert {http_status(server, tls=new) for server in (coordinator, *workers)} == {200}
    assert "Keeping to gRPC" not in caplog.text
    revoked = eg.TLS(new.ca, old.cert, old.key)
    with pytest.raises(errors.UnavailableError, match="rejected the TLS client certificate"):
        eg.Agent(coordinator.address, tls=revoked)
    with pytest.raises((urllib.error.URLError, ssl.SSLError, ConnectionError)):
        http_status(coordinator, tls=revoked)


@pytest.mark.parametrize("direct", [True, False])
def test_open_connections_outlive_a_certificate_and_still_detect_a_frozen_member(direct, tmp_path, keep, processes):
    authority = trustme.CA()
    secret = Secret(tmp_path / "secret", ca=authority.cert_pem.bytes(), **signed(authority))
    tls = eg.TLS(*(secret.folder / name for name in ("ca", "cert", "key")))
    coordinator = keep(eg.Coordinator(tls=tls, heartbeat_timeout=2, direct=direct))
    source = f"agent = eg.Agent(sys.argv[1], task={W0!r}, tls=eg.TLS(*sys.argv[2:])); print('joined'); time.sleep(60)"
    member = processes.script(source, coordinator.address, tls.ca, tls.cert, tls.key)
    observer = keep(eg.Agent(coordinator.address, tls=tls))
    member.expect("joined")
    for _ in range(3):
        secret.update(**signed(authority))
        coordinator.reload_credentials()
    assert observer.members()[W0].state == "alive"
    os.kill(member.pid, signal.SIGSTOP)
    eventually(lambda: observer.members()[W0].state == "dead")
    assert connection_of(observer).hello.attempt == 1


def test_unusable_tls_files_keep_the_previous_ones_and_are_logged_once(tmp_path, keep, caplog):
    authority = trustme.CA()
    client, good = issue(tmp_path / "client", HOST, authority=authority), signed(authority)
    good["ca"] = client.ca.read_bytes()
    secret = Secret(tmp_path, **good)
    coordinator = keep(
        eg.Coordinator(tls=eg.TLS(tmp_path / "ca", tmp_path / "cert", tmp_path / "key"), http=f"{HOST}:0")
    )
    for files, cause in [
        ({"key": signed(authority)["key"]}, "does not go with"),
        ({"ca": b""}, "is not PEM"),
        ({"ca": good["ca"] + good["ca"][:200]}, "is incomplete"),
        ({"ca": good["ca"][:100] + good["ca"][-100:]}, "damaged"),
        (signed(authority, not_after=datetime(2020, 1, 1, tzinfo=UTC)), "has expired"),
    ]:
        caplog.clear()
        secret.update(**good | files)
        eventually(lambda: warnings(caplog))
        eg.Agent(coordinator.address, tls=client).close()
        assert http_status(coordinator, tls=client) == 200
        assert [cause in line for line in warnings(caplog)] == [True]
    with pytest.raises(errors.UnavailableError, match="demands a TLS client certificate"):
        eg.Agent(coordinator.address, tls=eg.TLS(client.ca))


def test_sighup_reloads_and_launched_tasks_follow_the_file(processes, tmp_path):
    secret, tls = Secret(tmp_path / "secret", token=OLD), issue(tmp_path / "tls", HOST)
    flags = ["--token-file", secret.folder / "token", "--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key]
    coordinator = processes.server("coordinator", "--listen", f"{HOST}:0", "--state", "memory", *flags)
    worker = processes.server("worker", "--job", "worker", "--coordinator", coordinator.address, *flags)
    (script := tmp_path / "task.py").write_text(
        "import eagerly as eg\nagent = eg.Agent.from_env()\nprint('joined', agent.run)\nprint(agent.get('go'))"
    )
    launch = ["run", "--coordinator", coordinator.address, "--job", "worker=1", *flags, sys.executable, script]
    launcher = processes.start(*EAGERLY, *launch)
    run = launcher.expect(r"joined (\S+)")[1]

    secret.update(token=f"{NEW}\n")
    for server in (coordinator, worker):
        os.kill(server.pid, signal.SIGHUP)
        server.expect(r"Loaded the TLS certificate .*cert\.pem \(SHA-256 .*\) and 1 CA certificate")
        assert "Loaded 1 token from the token file" in server.output
    if "whose token was withdrawn" not in coordinator.output:
        coordinator.expect("whose token was withdrawn")
    with eg.Agent(coordinator.address, run=run, token=NEW, tls=tls) as agent:
        agent.insert("go", "1")
    assert launcher.finish() == 0, launcher.output
    with eg.connect(coordinator.address, token=NEW, tls=tls), eg.device(W0):
        assert int(xp.asarray(1) + 1) == 2
