"""The keys in which torchrun's launchers record themselves, so that a status can name the nodes that are missing.

A *launcher* is the torchrun process of one node. It connects to a *run*, which is one namespace of the coordinator, but
does not register as a task there. Several torchrun jobs can share a run with the program's own tasks, so the program's
barriers would wait for a registered launcher, and a run that declares its jobs would refuse it. Each torchrun job has
these keys instead:

    torchrun-nodes/ID/expected      the least number of nodes that the job needs
    torchrun-nodes/ID/launcher/N    the host and process id of the latest launcher of node N
    torchrun-nodes/ID/alive/N       an ephemeral key, which is deleted when that launcher exits or dies

torchrun assigns ranks only when its rendezvous completes, so nodes are numbered in order of arrival.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from eagerly_coordination.agent.blocking import Agent

DIRECTORY = "torchrun-nodes"
MAX_NAMED_NODES = 20

_NODE_KEY = re.compile(rf"{DIRECTORY}/([^/]+)/launcher/(\d{{1,9}})")


def record_launcher(agent: "Agent", job_id: str, expected_nodes: int, host: str, pid: int) -> None:
    """Record a launcher, which counts as alive until `agent` ends. The caller must hold the job's coordinator lock.

    The launcher reuses the number of a node that is gone, preferably one on the same host, or else gets the next
    number.
    """
    directory = f"{DIRECTORY}/{quote(job_id, safe='')}"
    running = read_jobs(agent.list(directory))
    if not running:  # No launcher is alive, so any keys are left over from an earlier job with this id.
        agent.delete(directory)
    nodes = running[0]["nodes"] if running else []
    gone = [node for node in nodes if node["state"] == "gone"]
    same_host = [node for node in gone if node["launcher"].startswith(f"{host}, ")]
    # Until all expected nodes have registered, a launcher on a new host is a new node and not a replacement.
    replaceable = same_host or (gone if len(nodes) >= expected_nodes else [])
    number = replaceable[0]["node"] if replaceable else len(nodes)
    agent.insert(f"{directory}/expected", str(expected_nodes), overwrite=True)
    agent.insert(f"{directory}/alive/{number}", "", overwrite=True, ephemeral=True)
    agent.insert(f"{directory}/launcher/{number}", f"{host}, pid {pid}", overwrite=True)


def read_jobs(keys: Mapping[str, bytes]) -> list[dict[str, Any]]:
    """Describe, as JSON values, each job that has a live launcher. Keys of any other form are ignored."""
    nodes_by_job = defaultdict[str, list[dict[str, Any]]](list)
    for key, launcher in keys.items():
        if match := _NODE_KEY.fullmatch(key):
            job, number = match.groups()
            state = "alive" if f"{DIRECTORY}/{job}/alive/{number}" in keys else "gone"
            nodes_by_job[job].append(
                {"node": int(number), "state": state, "launcher": launcher.decode(errors="replace")}
            )
    jobs = []
    for job, nodes in nodes_by_job.items():
        expected = keys.get(f"{DIRECTORY}/{job}/expected", b"")
        if re.fullmatch(rb"\d{1,9}", expected) and any(node["state"] == "alive" for node in nodes):
            nodes.sort(key=lambda node: node["node"])
            jobs.append({"id": unquote(job), "expected": int(expected), "nodes": nodes})
    return jobs


def headline(job: Mapping[str, Any]) -> str:
    """Say how many nodes of a job from `read_jobs` are alive, and name the first few that are missing."""
    nodes = job["nodes"]
    gone = [f"node {node['node']} (gone: {node['launcher']})" for node in nodes if node["state"] == "gone"]
    unseen = (f"node {number} (never registered)" for number in range(len(nodes), job["expected"]))
    named = list(itertools.islice(itertools.chain(gone, unseen), MAX_NAMED_NODES))
    alive, total = len(nodes) - len(gone), max(len(nodes), job["expected"])
    if total - alive > len(named):
        named.append(f"and {total - alive - len(named):,} more")
    missing = f". Missing: {', '.join(named)}" if named else ""
    return f"torchrun job {job['id']!r}: {alive:,} of {total:,} nodes alive{missing}"
