"""Whether a kernel may write an output over one of its inputs."""

from __future__ import annotations

from fusejit.ir.affine import Index
from fusejit.lowering.draft import Draft
from fusejit.lowering.kernel import Code


def can_overwrite(draft: Draft, source: int, output: int) -> bool:
    """Each element written is read, if at all, only by the step that writes it, and before it does."""
    loads = [step for step in draft.steps.values() if step.code is Code.LOAD and step.detail.array == source]
    written = [result.element.position for result in draft.results if result.element.array == output]
    # A later sweep would read what an earlier one wrote.
    in_one_pass = not draft.loops.swept and not draft.scatters
    return all(
        (in_one_pass and load.detail.position == position) or apart(load.detail.position, position)
        for load in loads
        for position in written
    )


def apart(first: Index, second: Index) -> bool:
    ranges = [(a.bounds(), b.bounds()) for a, b in zip(first, second, strict=True)]
    return any(a_high < b_low or b_high < a_low for (a_low, a_high), (b_low, b_high) in ranges)
