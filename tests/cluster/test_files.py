"""Parsing of cluster definitions, in the formats that people and TensorFlow write."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg

JOBS = {"ps": ["127.0.0.1:2221"], "worker": {0: "127.0.0.1:2222", 2: "127.0.0.1:2224"}}

TEXT = """\
cluster {
  job {
    name: "ps"
    tasks {
      value: "127.0.0.1:2221"
    }
  }
  job {
    name: "worker"
    tasks {
      value: "127.0.0.1:2222"
    }
    tasks {
      key: 2
      value: "127.0.0.1:2224"
    }
  }
}
job_name: "worker"
task_index: 2
protocol: "grpc"
"""
TYPED = """
# Typed in an editor { with a brace in a comment
cluster: { job { name: 'ps' tasks { value: 'grpc://127.0.0.1:2221' } }
           job < name: 'worker', tasks: [{key: 2, value: '127.0.0.1:2224'}, {key: 0, value: '127.0.0.1:2222'}] > }
job_name: 'worker'  task_index: 2
default_session_config { gpu_options { allow_growth: true } inter_op_parallelism_threads: 2 }
"""
PROTO_JSON = json.dumps(
    {
        "cluster": {
            "job": [{"name": "ps", "tasks": {"0": JOBS["ps"][0]}}, {"name": "worker", "tasks": JOBS["worker"]}]
        },
        "jobName": "worker",
        "taskIndex": 2,
        "defaultSessionConfig": {"experimental": {"collectiveGroupLeader": "/job:worker"}},
    }
)
TF_CONFIG = json.dumps({"cluster": JOBS, "task": {"type": "worker", "index": "2"}, "environment": "cloud"}, indent=1)


def tf_config(cluster, **task):
    return json.dumps({"cluster": cluster, "task": task}).encode()


@pytest.mark.parametrize("text", [TEXT, TYPED, PROTO_JSON, TF_CONFIG], ids=["text", "typed", "json", "tf_config"])
@pytest.mark.parametrize(
    "as_saved",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.replace("\n", "\r")],
    ids=["plain", "notepad", "old mac"],
)
def test_every_form_gives_the_same_server_def(text, as_saved, tmp_path):
    path = tmp_path / "cluster"
    path.write_bytes(as_saved(text).encode())
    server_def = eg.ServerDef.from_file(path)
    assert (server_def.cluster.as_dict(), server_def.job_name, server_def.task_index) == (JOBS, "worker", 2)
    assert eg.ClusterSpec.from_file(path) == eg.ClusterSpec(JOBS)


def test_the_text_format_round_trips_unchanged():
    assert eg.ServerDef.from_bytes(TEXT.encode()).to_text() == TEXT
    assert eg.ServerDef(JOBS, "worker", 2).to_text() == TEXT


def test_tf_config_is_read_from_the_environment(monkeypatch):
    with pytest.raises(eg.errors.NotFoundError, match="TF_CONFIG is not set"):
        eg.ServerDef.from_env()
    monkeypatch.setenv("TF_CONFIG", TF_CONFIG)
    assert eg.ServerDef.from_env() == eg.ServerDef(JOBS, "worker", 2)
    assert eg.ClusterSpec.from_env().as_dict() == JOBS


@pytest.mark.parametrize(
    ("data", "job", "address"),
    [
        (tf_config({"master": ["a:1"], "chief": ["b:1"]}, type="master"), "master", "a:1"),
        (tf_config({"worker": ["a:1"]}, type="evaluator", index=0), "evaluator", "a:1"),
        (json.dumps({"cluster": {"worker": ["grpc://a:1"]}}).encode(), "", "a:1"),
        (tf_config({"worker": ["[::1]:2222"]}, type="worker"), "worker", "[::1]:2222"),
    ],
)
def test_forms_from_public_configurations_are_accepted(data, job, address):
    server_def = eg.ServerDef.from_bytes(data)
    assert server_def.job_name == job
    assert next(iter(server_def.cluster.as_dict().values())) == [address]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (tf_config({"worker": [""]}), r"cluster.worker\[0\] is ''. It is empty"),
        (tf_config({"worker": ["me@host:1"]}), r"is 'me@host:1'.*write 'host:1'"),
        (tf_config({"worker": ["a:1,b:2"]}), r"is 'a:1,b:2'.*\['a:1', 'b:2'\]"),
        (tf_config({"worker": "a:1,b:2"}), r"cluster.worker is 'a:1,b:2'.*\['a:1', 'b:2'\]"),
        (tf_config({"worker": ["::1:2222"]}), r"is '::1:2222'.*'\[::1\]:2222'"),
        (tf_config({"worker": ["a:70000"]}), "0 to 65535"),
        (tf_config({"worker": ["a:1"]}, type="workers"), r"task.type is 'workers'.*Did you mean 'worker'"),
        (tf_config({"worker": ["a:1"]}, type="worker", index=-1), "task.index is -1"),
        (
            tf_config({"worker": ["a:1"]}, type="worker", index=1),
            "task.index is 1, but the tasks of job 'worker' are 0",
        ),
        (tf_config({"ps": ["a:1"], "worker": ["A:1"]}), r"cluster.ps\[0\] and cluster.worker\[0\] are both"),
        (b"{'cluster': {'worker': ['a:1']}}", "double quotes"),
        (TEXT.replace("job_name", "jobname").encode(), "jobname.*Did you mean 'job_name'"),
        (PROTO_JSON.replace("taskIndex", "task_idx").encode(), "task_idx.*Did you mean 'task_index'"),
        (TEXT[:100].encode(), "Cannot read it as a ServerDef"),
        (eg.ServerDef(JOBS, "worker", 2).to_bytes()[:20], "cut short"),
        (b"\xff\xfe\x00\x01", "neither UTF-8"),
        (b"", "no cluster"),
    ],
)
def test_a_mistake_is_refused_with_its_field_value_and_fix(data, expected_message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=expected_message):
        eg.ServerDef.from_bytes(data)


def test_a_peer_on_port_zero_needs_a_registry():
    jobs = {"worker": ["127.0.0.1:2222", "127.0.0.1:0"]}
    for use in (lambda: eg.Server(eg.ServerDef(jobs, "worker")), lambda: eg.connect(jobs)):
        with pytest.raises(eg.errors.InvalidArgumentError, match=r"cluster.worker\[1\] is '127.0.0.1:0'"):
            use()


def test_local_picks_a_free_port_for_each_task():
    jobs = eg.ClusterSpec.local({"ps": 1, "worker": 3}).as_dict()
    assert len({*jobs["ps"], *jobs["worker"]}) == 4


@given(st.dictionaries(st.text("abz_é", min_size=1, max_size=8), st.sets(st.integers(0, 999), min_size=1), min_size=1))
def test_any_cluster_survives_text_bytes_and_pickling(indices):
    jobs = {
        job: {index: f"host{number}:{index + 1}" for index in tasks}
        for number, (job, tasks) in enumerate(indices.items())
    }
    job = next(iter(jobs))
    original = eg.ServerDef(jobs, job, max(jobs[job]))
    assert eg.ServerDef.from_bytes(original.to_text().encode()) == original
    assert eg.ServerDef.from_bytes(original.to_bytes()) == original
    assert pickle.loads(pickle.dumps(original)) == original


@given(st.sampled_from([TEXT, PROTO_JSON, TF_CONFIG]), st.integers(0, 300), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_clearly_refused(text, offset, length, noise):
    data = text.encode()
    try:
        server_def = eg.ServerDef.from_bytes(data[:offset] + noise + data[offset + length :])
    except eg.errors.InvalidArgumentError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert eg.ServerDef.from_bytes(server_def.to_bytes()) == server_def


def test_check_prints_the_tasks_or_the_mistake(processes, tmp_path):
    (tmp_path / "good").write_text(TEXT)
    (tmp_path / "bad").write_bytes(tf_config({"worker": ["a:1", "a:0"]}, type="worker"))
    good, bad, absent = (processes.eagerly("check", name) for name in ("good", "bad", "absent"))
    assert good.returncode == 0 and b"* /job:worker/task:2  127.0.0.1:2224" in good.stdout
    assert bad.returncode == 1 and bad.stderr.startswith(b"error: cluster.worker[1] is 'a:0'")
    assert absent.returncode == 1 and b"Cannot read absent: No such file" in absent.stderr


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('cluster { job { name: "a" tasks { value: "h:1" } tasks { key: 0 value: "h:2" } } }', "the same key"),
        ('{"cluster": {"a": ["h:1", "h:2"]}, "task": {"type": "a", "id": 1}}', "'id' but no index"),
    ],
)
def test_an_ambiguous_task_definition_is_refused(text, expected_message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=expected_message):
        eg.ServerDef.from_bytes(text.encode())
