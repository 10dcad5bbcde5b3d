"""One round: draft, verify, choose, commit. With speculation off it is the same, with no drafts."""

import mlx.core as mx

from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.engine.sequence import Emitted, Sequence, Verified
from mlx_mtp.models.batch import Batch, join
from mlx_mtp.models.trunk import Trunk


def run_round(
    trunk: Trunk, drafter: Drafter | None, sequences: list[Sequence]
) -> list[list[Emitted]]:
    """Advance each sequence by at least one token. The host waits once, in `commit`."""
    for sequence in sequences:
        sequence.policy.begin_round()
    _launch(trunk, drafter, [s for s in sequences if s.in_flight is None])
    current = [(sequence, _take_in_flight(sequence)) for sequence in sequences]

    # A pass with no drafts cannot be rejected, so the next can start before its token is read.
    ahead = []
    for sequence, verified in current:
        if sequence.can_run_ahead(verified):
            sequence.last = verified.picks
            ahead.append(sequence)
    _launch(trunk, drafter, ahead)

    return [sequence.commit(verified) for sequence, verified in current]


def _launch(trunk: Trunk, drafter: Drafter | None, sequences: list[Sequence]) -> None:
    """Draft, verify and choose, and submit all of it without waiting."""
    if not sequences:
        return
    drafts = _draft(drafter, sequences)

    rows = [[sequence.last, *own] for sequence, own in zip(sequences, drafts, strict=True)]
    batch = Batch(trunk.kernels, [s.cache for s in sequences], [len(own) for own in rows])
    hidden = trunk(join([token for own in rows for token in own]), batch)
    logits = trunk.logits(hidden)

    pending = []
    shares = zip(sequences, drafts, batch.split(hidden), batch.split(logits), strict=True)
    for sequence, own_drafts, own_hidden, own_logits in shares:
        sequence.in_flight = sequence.choose(own_drafts, own_hidden, own_logits)
        pending += [sequence.in_flight.picks, *sequence.arrays()]
    mx.async_eval(pending)


def _draft(drafter: Drafter | None, sequences: list[Sequence]) -> list[list[mx.array]]:
    depths = [sequence.next_depth() for sequence in sequences]
    requests = [s.draft_request(d) for s, d in zip(sequences, depths, strict=True) if d]
    drafted = iter(drafter.draft(requests) if drafter and requests else [])
    return [next(drafted) if depth else [] for depth in depths]


def _take_in_flight(sequence: Sequence) -> Verified:
    verified, sequence.in_flight = sequence.in_flight, None
    assert verified is not None
    return verified
