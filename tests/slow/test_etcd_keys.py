"""Transactions and keys with a ttl on a coordinator whose state is in etcd."""

import signal
import time

from tests.coordination.conftest import deploy, durable  # noqa: F401
from tests.coordination.test_restarts import lossy  # noqa: F401
from tests.coordination.test_transactions import test_a_transaction_whose_reply_is_lost_takes_effect_once  # noqa: F401
from tests.coordination.test_ttl import (  # noqa: F401
    test_a_restart_gives_the_holder_time_to_reconnect_and_keeps_the_ttl,
)
from tests.slow.test_etcd import etcd, store  # noqa: F401
from tests.support.waiting import Background


def test_time_in_which_storage_holds_up_a_refresh_does_not_count(durable, etcd):  # noqa: F811
    agent = durable.join()
    agent.insert("a", "mine", ttl=1)
    for member in etcd.members:
        member.signal(signal.SIGSTOP)
    refresh = Background(agent.compare_and_swap, "a", "mine", "mine")
    time.sleep(1.3)
    for member in etcd.members:
        member.signal(signal.SIGCONT)
    assert refresh.result() and agent.try_get("a") == b"mine"
