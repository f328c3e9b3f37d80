"""The gRPC channel and server options that eagerly sets, each with its reason."""

Options = list[tuple[str, int]]

MAX_MESSAGE_BYTES = 64 << 20

# How long a worker, a client or a coordinator may leave a ping unanswered before its peer closes the connection.
# gRPC's core answers pings without the GIL, so only a stopped or unreachable process is silent. The limit for agents,
# which are the coordinator's clients, is not here: it is the coordinator's `heartbeat_timeout`.
WORKER_SILENCE_S = 10.0
CLIENT_SILENCE_S = 60.0
COORDINATOR_SILENCE_S = 60.0
LEADER_SILENCE_S = 3.0
"""Replaces `COORDINATOR_SILENCE_S` when an agent has standby coordinators to fail over to."""

CONNECT_TIMEOUT_S = 5.0
"""This is shorter than gRPC's default of 20 s, because a restarted pod's old address drops packets silently."""


def ping_interval_s(silence_s: float) -> float:
    """Return the time between keep-alive pings, for a peer that may be silent for `silence_s` seconds."""
    return min(silence_s / 4, 10.0)


def _common(silence_s: float) -> Options:
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", int(ping_interval_s(silence_s) * 1000)),
        ("grpc.keepalive_timeout_ms", int(silence_s * 1000)),
        ("grpc.http2.ping_timeout_ms", int(silence_s * 1000)),  # Newer versions of gRPC use this option.
        ("grpc.http2.max_pings_without_data", 0),  # Keep pinging during a long, idle wait.
        ("grpc.enable_channelz", 0),  # channelz records statistics for every message, which nothing reads.
    ]


def for_channel(silence_s: float) -> Options:
    """Return the options of a client's channel, which its owner must replace after any failure.

    A new channel resolves its server's name at once, whereas an old one does so at most every 30 s.
    """
    return [
        *_common(silence_s),
        ("grpc.min_reconnect_backoff_ms", int(CONNECT_TIMEOUT_S * 1000)),  # This sets the connect timeout.
        ("grpc.enable_http_proxy", 0),  # A web proxy in http_proxy must not receive a cluster's traffic.
        ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit another's back-off.
        ("grpc.enable_retries", 0),  # gRPC's retries would buffer sent messages. eagerly does its own resending.
        ("grpc.service_config_disable_resolution", 1),  # Saves a DNS query that some resolvers never answer.
    ]


def for_server(silence_s: float) -> Options:
    """Return the options of a server that drops a client after `silence_s` seconds without an answer to a ping."""
    return [
        *_common(silence_s),
        ("grpc.so_reuseport", 0),  # Otherwise two servers could bind the same port without an error.
        ("grpc.http2.max_ping_strikes", 0),  # Never disconnect a client for pinging too often.
        ("grpc.server.max_pending_requests", 100_000),  # gRPC cancels calls beyond these two limits.
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]
