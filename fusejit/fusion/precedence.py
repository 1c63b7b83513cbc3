"""Which kernels and library calls must run before which."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fusejit.fusion.groups import Group

LONGEST_SEARCH = 256  # groups; past it a cycle is presumed, which keeps planning linear


class Precedence:
    def __init__(self) -> None:
        self.later: dict[Group, set[Group]] = defaultdict(set)
        self.earlier: dict[Group, set[Group]] = defaultdict(set)
        self.depth: Counter[Group] = Counter()  # the longest chain of groups that wait for each

    def require(self, producer: Group, reader: Group) -> None:
        self.later[producer].add(reader)
        self.earlier[reader].add(producer)
        pending = [(producer, self.depth[reader] + 1)]
        while pending:
            group, depth = pending.pop()
            if self.depth[group] < depth:
                self.depth[group] = depth
                pending.extend((other, depth + 1) for other in self.earlier[group])

    def allows(self, producer: Group, readers: Iterable[Group]) -> bool:
        """False if one of the readers has to run first, which would close a cycle."""
        pending = [reader for reader in readers if reader is not producer]
        seen, searched = set(pending), 0
        while pending:
            group = pending.pop()
            if group is producer:
                return False
            if self.depth[group] > self.depth[producer]:
                searched += 1
                pending.extend(self.later[group] - seen)
                seen |= self.later[group]
            if searched > LONGEST_SEARCH:
                return False
        return True

    def running_order(self, groups: Sequence[Group]) -> Iterator[Group]:
        """As near to the program's own order as dependencies allow, so that arrays die when they would."""
        waiting = {group: len(self.earlier[group]) for group in groups}
        ready = [-group.number for group in groups if not waiting[group]]
        heapq.heapify(ready)
        while ready:
            group = groups[-heapq.heappop(ready)]
            yield group
            for reader in self.later[group]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, -reader.number)
