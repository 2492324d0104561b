"""Training that goes on when workers are lost or added, and resumes from its checkpoints.

    @sirtaki.elastic.run
    def train(state):
        while state.step < 1000:
            state.weights = state.weights - sirtaki.allreduce(gradient(state.weights))
            state.step += 1
            state.commit()

    sirtaki.init()
    train(sirtaki.elastic.ObjectState(weights=np.zeros(10), step=0))

Each framework's module `elastic` has all this, and states for its models.
"""

from sirtaki.elastic._loop import leave, report, run
from sirtaki.elastic._shards import Batch, Shards
from sirtaki.elastic._states import ObjectState, State
from sirtaki.errors import HostsUpdatedInterrupt

__all__ = ["Batch", "HostsUpdatedInterrupt", "ObjectState", "Shards", "State", "leave", "report", "run"]
