"""The components of a parallel tensor that survive the death of another component's task."""

import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import W0, W1


def test_surviving_components_stay_readable_and_consistent():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster, keep_alive=0.5) as ctx:
        flat = eg.ParallelDevice([W0, W1, W0])
        nested = eg.ParallelDevice([flat, W0])
        with eg.device(flat):
            variable = eg.Variable(xp.asarray(1))
        with eg.device(nested):
            deep = eg.Variable(xp.asarray(7))
        tensor, witness = flat.pack([1, 2, 3]), xp.ones(1, device=W1)
        ctx.sync()
        cluster.kill(W1)
        with pytest.raises(errors.UnavailableError):
            witness.numpy()

        first, lost, last = flat.unpack(tensor)
        assert (int(first), int(last)) == (1, 3)
        for use in (lost.numpy, lambda: lost + 1, flat.unpack(variable)[1].numpy):
            with pytest.raises(errors.UnavailableError, match=W1):
                use()
        inner, outer = nested.unpack(deep)
        assert (int(flat.unpack(inner)[2]), int(outer)) == (7, 7)

        with pytest.raises(errors.UnavailableError, match=W1):
            variable.assign_add(1)
        assert [int(part) for part in flat.unpack(variable)[::2]] == [2, 2]
