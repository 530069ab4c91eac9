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
    ALIGNED,
    CLEAR,
    FAVOURITE,
    FEW_ROWS,
    LAYER_ALIGNMENT,
    LEAST_PROMISE,
    RIVAL_PROMISE,
    SIZE_PENALTY,
    SUBSTANTIAL,
    TIED,
)

LEADS, TIES = 3, 3  # The faults that are tried on all rows, and the variants of each.
FAINT_ROWS = 12  # That are looked at, where the error is not clear.
RARE_TRIES = 40  # After so many rare variants, no further fault's are tried. It bounds the time.


class Scout:
    """Adds its finds to `search`. Each stage yields after a find, for the caller to stop it.

    It looks for faults in `scope`, whose rows start at `first`. `noise` is each row's at 8 bits.
    `glimpse` gives a variant's direction in so many rows.
    """

    def __init__(
        self,
        search: FaultSearch,
        scope: Scope,
        first: int,
        noise: Floats,
        glimpse: Callable[[int, Variant], Floats | None],
    ) -> None:
        sizes = np.linalg.norm(search.error.astype(np.float64), axis=1)
        self._is_clear = bool(np.median((sizes / noise)[first:][:FEW_ROWS]) > CLEAR)
        rows = min(len(sizes), first + (FEW_ROWS if self._is_clear else FAINT_ROWS))
        # Among so few, one wild row must not decide.
        weights = np.minimum(1, np.median(sizes[first:rows]) / np.maximum(sizes[:rows], 1e-300))
        self._near = search.part(weights.astype(np.float32)[:, None], partial(glimpse, rows))
        self._search, self._scope = search, scope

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

    def try_usual(
        self, faults: Sequence[Fault], layers: tuple[int, ...] | None = None
    ) -> Iterator[None]:
        for fault in self._search.likeliest_first(faults):
            yield from self._pursue(fault, replace(self._scope, layers=layers), rare=False)

    def try_rare(self, faults: Sequence[Fault]) -> Iterator[None]:
        """Of the faults whose usual variants are most like the error, in direction and size."""

        def likeness(fault: Fault) -> float:
            tests = [test for test in self._near.of(fault) if test.alignment]
            sizes = (abs(math.log(test.slope / test.alignment)) for test in tests)
            alike = max((test.alignment for test in tests), default=0)
            return alike - SIZE_PENALTY * min(sizes, default=math.inf)

        most = len(self._near.tests) + RARE_TRIES
        for fault in sorted(faults, key=likeness, reverse=True):
            if len(self._near.tests) < most:
                yield from self._pursue(fault, self._scope, rare=True)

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
        """The lead in some layers, and then every fault in the layers that seem to be wrong."""
        places = [missing] if missing else []
        # A faint error may show in no few rows, so its lead is narrowed on all of them.
        is_faint = not (self._is_clear or self._near.leads)
        search = self._search if is_faint and self._search.leads else self._near
        # A few layers may have so little of a fault's whole effect that it is no lead.
        tests = (test for test in search.tests if test.fault.in_kernels)
        if lead := max(tests, key=lambda test: (test.promise, test.alignment), default=None):
            yield from self._narrowed(search, lead, places)
        near = filter(None, (self._near.regress(x.fault, x.variant) for x in places))
        if not (place := max(near, key=lambda test: test.alignment, default=None)):
            return
        gross = [fault for fault in faults if fault.in_kernels and not fault.faint]
        yield from self.try_usual(gross, place.variant.scope.layers)
        for lead in self._near.leads[:1]:
            yield from self._promote(lead.fault)

    def _narrowed(
        self, search: FaultSearch, lead: Regression, places: list[Regression]
    ) -> Iterator[None]:
        is_mild = search is self._near and lead.alignment > ALIGNED
        for narrow in (search.in_layers, search.by_layer)[: 1 + is_mild]:
            if (better := narrow(lead)) is not lead:
                places.append(better)
                search.refine(lead.fault)
                self._near.pursue(lead.fault, better.variant.scope, rare=False)
                yield from self._promote(lead.fault)

    def _pursue(self, fault: Fault, scope: Scope, rare: bool) -> Iterator[None]:
        self._near.pursue(fault, scope, rare)
        if (best := self._near.best) and best.fault is fault and best.explained > SUBSTANTIAL:
            yield from self._promote(fault)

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
