"""A short-lived program that builds a private network of namespaces, and hands it to its parent. See `network`.

It runs as a script and imports only the standard library, because the kernel gives a new user namespace only to a
process that has a single thread. It leaves the machine's network namespace before it configures anything.

Its one argument is a JSON object with the fields of `Layout`. It sends file descriptors to its parent, one in each
message, in this order: the router's user and network namespaces; each task's network and UTS namespaces; and the
coordinator's listening sockets. If it fails, it prints the reason and exits with status 1.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

INTERFACE = "eth0"
"""The name of each host's link to the router."""

_FIRST_TABLE = 1000  # The kernel's own tables have numbers below 256.
_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


class Layout(NamedTuple):
    """Describes the network to build.

    Attributes:
        channel: The file descriptor of a Unix socket that leads to the parent.
        ip_program: The path of iproute2's `ip`.
        subnet: The range of all addresses, such as "198.18.0.0/24". Hosts have no route to anything else.
        router: The router's address.
        tasks: The address of each task's host.
        coordinator: The address of the coordinator's host.
        ports: The ports to listen on at the coordinator's host.
    """

    channel: int
    ip_program: str
    subnet: str
    router: str
    tasks: list[str]
    coordinator: str
    ports: list[int]


def build(layout: Layout) -> None:
    """Create the router and the hosts, and send their file descriptors to the parent."""
    channel = socket.socket(fileno=layout.channel)

    def hand_over(descriptor: int) -> None:
        socket.send_fds(channel, [b"\0"], [descriptor])
        os.close(descriptor)

    _enter_first_namespace()
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # This setting belongs to the current network namespace.
    router = _open_namespace("net")
    hand_over(_open_namespace("user"))
    hand_over(os.dup(router))
    for address in layout.tasks:
        _enter_new_host(layout, router, address)
        hand_over(_open_namespace("net"))
        hand_over(_open_namespace("uts"))
    _enter_new_host(layout, router, layout.coordinator)
    for port in layout.ports:
        hand_over(socket.create_server((layout.coordinator, port), backlog=socket.SOMAXCONN).detach())
    _call_libc("setns", router, _CLONE_NEWNET)
    for address in [*layout.tasks, layout.coordinator]:
        link = _router_link(address)
        _run_ip(
            layout,
            f"address add {layout.router}/32 dev {link}",
            f"link set {link} up",
            f"route add {address}/32 dev {link}",
            f"rule add from {address} priority 1 lookup {routing_table(address)}",
        )


def routing_table(address: str) -> int:
    """Return the number of the table that the router consults first for a host's packets. It is empty at first."""
    return _FIRST_TABLE + int(address.rpartition(".")[2])


def _enter_first_namespace() -> None:
    """Move to a new network namespace. If that takes privileges, get them by becoming root of a new user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call_libc("unshare", _CLONE_NEWNET)
    except PermissionError:
        _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")  # The kernel requires this before it accepts a group map.
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def _enter_new_host(layout: Layout, router: int, address: str) -> None:
    """Move to new namespaces that have an address, a host name, and a link whose other end is in the router."""
    _call_libc("unshare", _CLONE_NEWNET | _CLONE_NEWUTS)
    # gloo tells its peers the address that the host name resolves to. An address resolves to itself, without DNS.
    socket.sethostname(address)
    _run_ip(
        layout,
        "link set lo up",
        f"link add {INTERFACE} type veth peer name {_router_link(address)} netns /proc/{os.getpid()}/fd/{router}",
        f"address add {address}/32 dev {INTERFACE}",
        f"link set {INTERFACE} up",
        f"route add {layout.subnet} via {layout.router} dev {INTERFACE} onlink",
    )


def _router_link(address: str) -> str:
    """Return the name of the router's end of a host's link."""
    return f"host{address.rpartition('.')[2]}"


def _open_namespace(kind: str) -> int:
    return os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)


def _run_ip(layout: Layout, *commands: str) -> None:
    """Run `ip` commands in the current network namespace. `ip` prints its own reason if it fails."""
    if subprocess.run([layout.ip_program, "-batch", "-"], input="\n".join(commands), text=True).returncode:
        sys.exit(1)


def _call_libc(function: str, *arguments: int) -> None:
    """Call a C function that `os` offers only from Python 3.12."""
    if getattr(_libc, function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)


if __name__ == "__main__":
    try:
        build(Layout(**json.loads(sys.argv[1])))
    except OSError as _error:
        sys.exit(str(_error))
