"""How a call's pieces reach the ranks."""

from tests.hub.state.simulation import Job
from torchcrew.protocol import messages as m
from torchcrew.protocol.pieces import MOST_KEPT


def test_hosts_share_each_piece_and_one_that_lags_has_it_fetched_again():
    job = Job(hosts=3).ready().start()
    count = MOST_KEPT + 1
    for index in range(count):
        for agent in job.agents[:2]:
            agent.report(m.GetPayload(agent.index, index))
        job.client.send(m.Payload(job.client.one(m.GetPayload).rank, index, count, b"%d" % index))
        for agent in job.agents[:2]:
            assert agent.one(m.Payload) == m.Payload(agent.index, index, count, b"%d" % index)
    late = job.agents[2]
    assert not late.inbox
    late.report(m.GetPayload(2, 1))
    assert late.one(m.Payload).data == b"1"
    late.report(m.GetPayload(2, 0))
    assert (late.inbox, job.client.inbox) == ([], [m.GetPayload(2, 0)])
