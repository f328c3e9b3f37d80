"""Leader election: the coordinator that holds the key `leader` under an etcd lease is the leader.

A coordinator of the first release cannot read the current format. It finds that out only after it has won the key, and
then it keeps the key until just before it claims it again, which would shut out every other standby. So a candidate
takes the key from such a holder if the stored format is current. That is safe, because the format rises only under a
current leader or in an empty prefix: the holder won the key after that, and so it has never served or written.
"""

import asyncio
import contextlib
import secrets
import socket
import time

from eagerly_coordination.storage import FORMAT_VERSION
from eagerly_coordination.storage.etcd_client import EtcdClient
from eagerly_core import errors
from eagerly_protos import etcd_pb2 as pb

LEASE_S = 5
RENEW_EVERY_S = 0.5
CAMPAIGN_EVERY_S = 0.2
MARGIN_S = 0.5
"""A term ends this long before its lease does, in case the local clock runs slower than etcd's.

The lease's time is counted from before the request that granted or renewed it.
"""

_NAME_SUFFIX = b" format %d" % FORMAT_VERSION  # The names of the first release's terms have no such suffix.
_Equals, _Step = pb.Transaction.Equals, pb.Transaction.Step


class Term:
    """One attempt to become and remain the leader. Once a term has expired, it is never valid again.

    Only the coordinator's event loop may use it.
    """

    def __init__(self, etcd: EtcdClient) -> None:
        self._etcd = etcd
        self._key = etcd.prefix + b"leader"
        self._name = f"{socket.gethostname()} {secrets.token_hex(8)}".encode() + _NAME_SUFFIX
        self._lease = 0
        self._valid_until = 0.0
        self._renewer: asyncio.Task[None] | None = None
        self.fence = _Equals(target=_Equals.VALUE, key=self._key, value=self._name)
        """The condition that every write must carry: the leader's key still names this term."""

    def is_valid(self) -> bool:
        """Return whether the lease is certain not to have expired. The term leads only once `campaign` returns."""
        return time.monotonic() < self._valid_until

    async def campaign(self, has_current_format: pb.Transaction.Equals) -> None:
        """Obtain a lease, and wait until this term holds the leader's key.

        Args:
            has_current_format: The condition that the stored format is this version's.

        Raises:
            UnavailableError: etcd cannot be reached, or the lease expired during the wait.
        """
        asked_at = time.monotonic()
        granted = await self._etcd.call(
            "Lease/LeaseGrant", pb.AskLease(number=LEASE_S), pb.Lease, may_retry=lambda: False
        )
        self._lease, self._valid_until = granted.id, asked_at + granted.seconds - MARGIN_S
        self._renewer = asyncio.create_task(self._renew())
        # Put the leader's key if it does not exist (its creation revision is 0), and otherwise read it.
        claim = pb.Transaction(
            conditions=[_Equals(target=_Equals.CREATED, key=self._key, created=0)],
            then=[_Step(put=pb.Put(key=self._key, value=self._name, lease=self._lease))],
            otherwise=[_Step(get=pb.Span(key=self._key))],
        )
        while self.is_valid():
            outcome = await self._etcd.call("KV/Txn", claim, pb.Outcome, self.is_valid)
            # The key already names this term if an earlier attempt succeeded and its answer was lost.
            if outcome.held or (holder := outcome.results[0].found.pairs[0].value) == self._name:
                return
            if b" format " not in holder:
                is_same_holder = _Equals(target=_Equals.VALUE, key=self._key, value=holder)
                takeover = pb.Transaction(conditions=[has_current_format, is_same_holder], then=claim.then)
                if (await self._etcd.call("KV/Txn", takeover, pb.Outcome, self.is_valid)).held:
                    return
            await asyncio.sleep(CAMPAIGN_EVERY_S)
        raise errors.UnavailableError(f"Cannot keep a lease in {self._etcd.label}")

    def invalidate(self) -> None:
        """Treat the lease as expired from now on, without contacting etcd."""
        self._valid_until = 0.0

    async def end(self) -> None:
        """End the term and try to revoke its lease, so that a standby can take over without waiting for expiry."""
        self.invalidate()
        if self._renewer is not None:
            self._renewer.cancel()
            self._renewer = None
            with contextlib.suppress(errors.EagerlyError):
                await self._etcd.call(
                    "Lease/LeaseRevoke", pb.AskLease(number=self._lease), pb.Lease, may_retry=lambda: False
                )

    async def _renew(self) -> None:
        while self.is_valid():
            asked_at = time.monotonic()
            with contextlib.suppress(errors.EagerlyError):
                lease = await self._etcd.call(
                    "Lease/LeaseKeepAlive",
                    pb.AskLease(number=self._lease),
                    pb.Lease,
                    self.is_valid,
                    attempt_s=2 * RENEW_EVERY_S,
                )
                if self.is_valid():  # etcd renews an expired lease without an error, but for 0 s.
                    self._valid_until = asked_at + lease.seconds - MARGIN_S
            await asyncio.sleep(RENEW_EVERY_S)
