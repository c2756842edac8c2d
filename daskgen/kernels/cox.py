"""Sums over the risk set of each event."""

from daskgen.kernels.jit import kernel
from daskgen.typing import Array


@kernel
def compute_risk_sums(
    columns: Array,
    risk: Array,
    intervals: Array,
    events: Array,
    fractions: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Sum `risk * column` over the risk set, for each column and event.

    A sample is at risk at the event times with indices in (intervals[0], intervals[1]]. The samples
    in `events` have an event at their last time, and each excludes its entry of `fractions` of the
    tied events.
    """
    risk_set_sums, tied_sums, entry_indices, exit_indices = (
        scratch[0],
        scratch[1],
        intervals[0],
        intervals[1],
    )
    for row in range(len(columns)):
        column = columns[row]
        for time in range(len(risk_set_sums)):
            risk_set_sums[time] = tied_sums[time] = 0.0
        for i in range(len(risk)):
            value = risk[i] * column[i]
            risk_set_sums[exit_indices[i]] += value
            if entry_indices[i]:
                risk_set_sums[entry_indices[i]] -= value
        for i in events:
            tied_sums[exit_indices[i]] += risk[i] * column[i]
        total = 0.0
        for time in range(len(risk_set_sums) - 1, 0, -1):
            total += risk_set_sums[time]
            risk_set_sums[time] = total
        for k, i in enumerate(events):
            out[row, k] = risk_set_sums[exit_indices[i]] - fractions[k] * tied_sums[exit_indices[i]]
