"""Every gRPC option that we set, with its reason."""

Options = list[tuple[str, int]]

MAX_MESSAGE_BYTES = 64 << 20

# How long each side lets a silent peer be. gRPC's core answers pings without the GIL, so only a stopped or
# unreachable process is silent. The coordinator's patience with agents is its `heartbeat_timeout`.
WORKER_SILENCE_S = 10.0
CLIENT_SILENCE_S = 60.0
COORDINATOR_SILENCE_S = 60.0
LEADER_SILENCE_S = 3.0
"""For an agent that has other coordinators to turn to."""

CONNECT_TIMEOUT_S = 5.0
"""The old address of a restarted pod drops packets, and gRPC's default would wait 20 s for an answer from it."""


def ping_interval_s(silence_s: float) -> float:
    return min(silence_s / 4, 10.0)


def _common(silence_s: float) -> Options:
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", int(ping_interval_s(silence_s) * 1000)),
        ("grpc.keepalive_timeout_ms", int(silence_s * 1000)),
        ("grpc.http2.ping_timeout_ms", int(silence_s * 1000)),  # Newer cores heed this one instead.
        ("grpc.http2.max_pings_without_data", 0),  # A quiet wait needs pings most of all.
        ("grpc.enable_channelz", 0),  # Bookkeeping on every message that nobody reads.
    ]


def for_channel(silence_s: float) -> Options:
    """Return the options of a client's channel, which its owner must replace after any failure.

    A new channel resolves its server's name at once, whereas an old one does so at most every 30 s.
    """
    return [
        *_common(silence_s),
        ("grpc.min_reconnect_backoff_ms", int(CONNECT_TIMEOUT_S * 1000)),  # Despite its name, the connect timeout.
        ("grpc.enable_http_proxy", 0),  # http_proxy is meant for the web, and would swallow a cluster's traffic.
        ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit another's back-off.
        ("grpc.enable_retries", 0),  # It would buffer what we send; we know better what may be sent again.
        ("grpc.service_config_disable_resolution", 1),  # Saves a DNS query that some resolvers never answer.
    ]


def for_server(silence_s: float) -> Options:
    return [
        *_common(silence_s),
        ("grpc.so_reuseport", 0),  # Otherwise two servers share a port in silence.
        ("grpc.http2.max_ping_strikes", 0),  # Never hang up on a client for its pings.
        ("grpc.server.max_pending_requests", 100_000),  # Past these, a crowd that connects at once is cancelled.
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]
