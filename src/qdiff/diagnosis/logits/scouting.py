"""The wide search. Every fault is tried on a few rows, and only the likely ones on all of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.lookalikes import lookalike, missing_layers
from qdiff.diagnosis.catalogue.variants import Fault, Variant
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.diagnosis.statistics.regression import Regression
from qdiff.diagnosis.statistics.search import FaultSearch
from qdiff.diagnosis.thresholds import (
    CALLS_RATIO,
    CLEAR,
    FAVOURITE,
    FEW_ROWS,
    LAYER_ALIGNMENT,
    LAYER_GAIN,
    LEAST_PROMISE,
    RIVAL_PROMISE,
    ROW_RATIO,
    SIZE_PENALTY,
    SPARED,
    SUBSTANTIAL,
    TIED,
)

LEADS, TIES = 3, 3  # The faults that are tried on all rows, and the variants of each.
LAYER_LEADS = 2  # The faults that are tried in sets of layers.
FAINT_ROWS = (
    12,
    32,
)  # That are looked at where the error is not clear: at first, and in some layers.


class Scout:
    """Adds its finds to `search`. Each stage yields after a find, for the caller to stop it.

    It looks for faults in `scope`, whose rows start at `first`. `noise` is each row's at 8 bits.
    `glimpse` gives a variant's direction in so many rows. `at_zero` says whether the first row is
    that of position 0.
    """

    def __init__(
        self,
        search: FaultSearch,
        scope: Scope,
        first: int,
        noise: Floats,
        glimpse: Callable[[int, Variant], Floats | None],
        at_zero: bool,
    ) -> None:
        self._search, self._scope, self._first, self._glimpse = search, scope, first, glimpse
        self._sizes = np.linalg.norm(search.error.astype(np.float64), axis=1)
        self._is_clear = bool(np.median((self._sizes / noise)[first:][:FEW_ROWS]) > CLEAR)
        self._noise = noise if at_zero and not scope.start else None
        self._near = self._on_rows(FEW_ROWS if self._is_clear else FAINT_ROWS[0])
        self._places: list[Regression] = []  # Faults that fit better in some layers than in all.

    def _on_rows(self, count: int) -> FaultSearch:
        sizes = self._sizes[: self._first + count]
        # Among so few, one wild row must not decide.
        weights = np.minimum(1, np.median(sizes[self._first :]) / np.maximum(sizes, 1e-300))
        glimpse = partial(self._glimpse, len(sizes))
        return self._search.part(weights.astype(np.float32)[:, None], glimpse)

    @property
    def favourites(self) -> list[Regression]:
        """The tests on all rows of a variant that did far better on the first than other faults."""
        if not (leads := self._near.leads):
            return []
        others = [test.alignment for test in self._near.tests if test.fault is not leads[0].fault]
        if leads[0].alignment < FAVOURITE * max(others, default=0):
            return []
        fault, variant = leads[0].fault, leads[0].variant
        tests = [x for x in self._search.of(fault) if x.variant.key == variant.key]
        return sorted(tests, key=lambda test: (test.variant != variant, -test.alignment))[:TIES]

    @property
    def confirmed(self) -> Regression | None:
        """The test on all rows of a variant that is most of the first rows' error."""
        best = self._near.best
        return (
            self._search.test(best.fault, best.variant)
            if best and best.explained > SUBSTANTIAL
            else None
        )

    def try_usual(
        self, faults: Sequence[Fault], layers: tuple[int, ...] | None = None
    ) -> Iterator[None]:
        for fault in self._search.likeliest_first(faults):
            yield from self._pursue(fault, replace(self._scope, layers=layers), rare=False)

    def try_rare(self, faults: Sequence[Fault], tries: int) -> Iterator[None]:
        """Of the faults whose usual variants are most like the error, in direction and size.

        After so many `tries`, no further fault's are tried.
        """

        def likeness(fault: Fault) -> float:
            tests = [test for test in self._near.of(fault) if test.alignment]
            sizes = (abs(math.log(test.slope / test.alignment)) for test in tests)
            alike = max((test.alignment for test in tests), default=0)
            return alike - SIZE_PENALTY * min(sizes, default=math.inf)

        most = len(self._near.tests) + tries
        for fault in sorted(filter(self._suits_position_0, faults), key=likeness, reverse=True):
            if len(self._near.tests) < most:
                yield from self._pursue(fault, self._scope, rare=True)

    def _suits_position_0(self, fault: Fault) -> bool:
        """RoPE's faults spare it, and the weights' do not. The usual variants show which."""

        def share(rows: Floats) -> float:
            """Of position 0's error in a typical row's."""
            ratios = np.linalg.norm(rows, axis=1) / lengths * own
            return float(ratios[0] / (np.median(ratios) or 1e-30))

        scopes = ((test, test.variant.scope) for test in self._near.of(fault))
        tests = [test for test, scope in scopes if not (scope.start or scope.layers)]
        if self._noise is None or not tests:
            return True
        lengths = np.linalg.norm(self._near.error, axis=1) + 1e-30
        own = (self._sizes / self._noise)[: len(lengths)]
        is_spared = share(self._near.error) < SPARED
        shares = [share(self._near.effect(test)) for test in tests]
        if own[0] > ROW_RATIO and not is_spared:
            return max(shares) > SPARED / 10
        return bool(own[0] > CLEAR) or not is_spared or min(shares) < SPARED

    def follow_the_lead(self) -> Iterator[None]:
        """A fault that a large error is much like, before the rare ones: in all its forms."""
        for lead in self._near.leads[:1]:
            if self._is_clear and lead.promise > LEAST_PROMISE:
                yield from self._pursue(lead.fault, self._scope, rare=True)
                self._near.bisect(lead.fault)
                yield from self._promote(lead.fault)
                for best in _likest(self._near)[:1]:
                    yield from self._narrowed(self._near, best, self._near.in_layers)

    def conclude(self) -> Iterator[None]:
        """The leads at other amounts and on all rows, and then in only some of the calls."""
        for index, lead in enumerate(self._leads(self._near)):
            if not index and lead.promise > LEAST_PROMISE:
                self._near.bisect(lead.fault)
            yield from self._promote(lead.fault)
        # Later calls can have a kernel of their own only if the first rows fit better than all.
        for lead in self._leads(self._search, in_kernels=True)[:2]:
            near = self._near.regress(lead.fault, lead.variant)
            if self._is_clear and not (near and near.promise > LEAST_PROMISE):
                continue
            if self._search.in_calls(lead) is not lead:
                self._search.refine(lead.fault)
                yield

    def in_layers(self, faults: Sequence[Fault], missing: Regression | None) -> Iterator[None]:
        """The leads in some layers, and then every fault in the layers that seem to be wrong."""
        # A faint error may show in no few rows, so its lead is narrowed on all of them.
        is_faint = not (self._is_clear or self._near.leads)
        search = self._search if is_faint and self._search.leads else self._near
        gross = [x for x in faults if x.in_kernels and not x.faint and self._suits_position_0(x)]
        if search.conditions.ruined and not any(map(self._is_promising, gross)):
            # Nonsense from some layers is unlike that from all, but like that from their ends.
            count = len(search.conditions.model.architecture.layers)
            for run in (range(count * 3 // 4, count), range(max(count // 4, 1))):
                yield from self.try_usual(gross, tuple(run))
        # A few layers may have so little of a fault's whole effect that it is no lead.
        leads = [x for x in _likest(search) if x.fault in gross or search is self._search]
        for lead in leads[: LAYER_LEADS if search is self._near else 1]:
            yield from self._narrowed(search, lead, search.in_layers)
        for lead in _likest(search)[:1]:
            yield from self._narrowed(search, lead, search.by_layer)
        places = filter(None, (missing, *self._places))
        near = (self._near.regress(x.fault, x.variant) or x for x in places)
        if not (place := max(near, key=lambda test: test.alignment, default=None)):
            return
        scope = replace(self._scope, layers=place.variant.scope.layers)
        if not self._is_clear:
            self._near = self._on_rows(FAINT_ROWS[1])
        yield from self.try_usual(gross, scope.layers)
        for lead in _likest(self._near)[:1]:
            yield from self._pursue(lead.fault, scope, rare=True)
        for lead in _likest(self._near)[:1]:
            # Another fault found these layers, and so may have missed some.
            gain = LAYER_GAIN if place.fault in (lead.fault, lookalike) else 1
            if lead.variant != place.variant and lead.alignment > gain * place.alignment:
                yield from self._narrowed(self._near, lead, self._near.in_layers)
            yield from self._promote(lead.fault)

    def _narrowed(
        self, search: FaultSearch, lead: Regression, narrow: Callable[[Regression], Regression]
    ) -> Iterator[None]:
        if (better := narrow(lead)) is not lead:
            self._places.append(better)
            search.refine(lead.fault)
            self._near.pursue(lead.fault, better.variant.scope, rare=False)
            if search is not self._near or self._is_promising(lead.fault):
                yield from self._promote(lead.fault)

    def _is_promising(self, fault: Fault) -> bool:
        return any(test.promise > LEAST_PROMISE for test in self._near.of(fault))

    def _pursue(self, fault: Fault, scope: Scope, rare: bool) -> Iterator[None]:
        self._near.pursue(fault, scope, rare)
        if (best := self._near.best) and best.fault is fault and best.explained > SUBSTANTIAL:
            yield from self._promote(fault)
            whole = self._search.test(fault, best.variant)
            # What fits the first rows far better than all has a twin, or is in the first calls.
            if whole and 1 - whole.explained > CALLS_RATIO * (1 - best.explained):
                self._near.pursue(fault, scope, rare, every=True)
                yield from self._promote(fault)
                self._search.in_calls(whole)
                self._search.refine(fault)
                yield

    def locate(self) -> Regression | None:
        """A gross fault in one layer is unlike the same in all, but loses what that layer adds."""
        variants = (
            variant.within(replace(self._scope, layers=variant.scope.layers))
            for variant in missing_layers(self._search.conditions)
        )
        tests = filter(None, (self._near.regress(lookalike, variant) for variant in variants))
        best = max(tests, key=lambda test: test.alignment, default=None)
        if best is None or best.alignment < LAYER_ALIGNMENT:
            return None
        return self._search.regress(lookalike, best.variant)

    @staticmethod
    def _leads(search: FaultSearch, in_kernels: bool = False) -> list[Regression]:
        leads = [lead for lead in search.leads if lead.fault.in_kernels or not in_kernels]
        return [x for x in leads[:LEADS] if x.promise > RIVAL_PROMISE * leads[0].promise]

    def _promote(self, fault: Fault) -> Iterator[None]:
        """Variants of one fault may differ only in later rows."""
        tests = sorted(self._near.of(fault), key=lambda test: -test.promise)
        tied = [test for test in tests[:TIES] if test.promise > TIED * tests[0].promise]
        for test in tied if tied and tied[0].promise > LEAST_PROMISE else tied[:1]:
            self._search.test(fault, test.variant)
        if any(test.promise > LEAST_PROMISE / 2 for test in self._search.of(fault)):
            self._search.refine(fault)
        yield


def _likest(search: FaultSearch) -> list[Regression]:
    """The test of each fault of a kernel that is most like the error, from the best."""
    tests = sorted((x for x in search.tests if x.fault.in_kernels), key=lambda x: x.alignment)
    return sorted({x.fault: x for x in tests}.values(), key=lambda x: -x.alignment)
