"""One round: draft, verify, choose, commit. With speculation off it is the same, with no drafts."""

import mlx.core as mx

from mlx_mtp.drafters.interface import Drafter, DraftRequest
from mlx_mtp.engine.sequence import Emitted, Sequence, Verified
from mlx_mtp.models.batch import Batch, join
from mlx_mtp.models.trunk import Trunk


def run_round(
    trunk: Trunk, sequences: list[Sequence], may_run_ahead: bool = True
) -> list[list[Emitted]]:
    """Advance each sequence by at least one token. The host waits once, in `commit`."""
    leader = next((s for s in sequences if s.policy.fixed_depth is None), sequences[0])
    for sequence in sequences:
        sequence.policy.begin_round(len(sequences), leader.policy)
    waiting = [sequence for sequence in sequences if sequence.in_flight is None]
    _verify(trunk, waiting, _draft(waiting))
    current = [(sequence, _take_in_flight(sequence)) for sequence in sequences]

    # A pass with no drafts cannot be rejected, so the next can start before its token is read.
    runs_ahead = may_run_ahead and all(s.can_run_ahead(verified) for s, verified in current)
    if runs_ahead:
        for sequence, verified in current:
            sequence.run_ahead(verified)
        _verify(trunk, sequences, [[] for _ in sequences])

    # Entering or leaving a run of queued passes puts two passes in a round's time, or none.
    has_drafts = any(verified.drafts for _, verified in current)
    is_one_pass = not waiting if runs_ahead else has_drafts and len(waiting) == len(sequences)
    return [sequence.commit(verified, is_one_pass) for sequence, verified in current]


def _draft(sequences: list[Sequence]) -> list[list[mx.array]]:
    requests: dict[Drafter, dict[Sequence, DraftRequest]] = {}
    for sequence in sequences:
        if wanted := sequence.next_drafts():
            drafter, request = wanted
            requests.setdefault(drafter, {})[sequence] = request
    drafts: dict[Sequence, list[mx.array]] = {}
    for drafter, own in requests.items():
        drafts.update(zip(own, drafter.draft(list(own.values())), strict=True))
    if drafts:
        mx.async_eval(list(drafts.values()))  # they run while the trunk's pass is being built
    return [drafts.get(sequence, []) for sequence in sequences]


def _verify(trunk: Trunk, sequences: list[Sequence], drafts: list[list[mx.array]]) -> None:
    """Run the trunk and choose, and submit all of it without waiting."""
    if not sequences:
        return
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


def _take_in_flight(sequence: Sequence) -> Verified:
    verified, sequence.in_flight = sequence.in_flight, None
    assert verified is not None
    return verified
