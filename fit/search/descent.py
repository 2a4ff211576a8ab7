"""The search over options: change one at a time, and have the estimator judge only what promises a gain."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from fit.search.candidate import Candidate, beats
from fit.search.layout import Options, Score


class Descent(ABC):
    """A subclass places the model for one `--split-mode`."""

    def __init__(self) -> None:
        self._best: Candidate | None = None
        self._hopes: dict[Options, Score | None] = {}
        self._settled: set[Options] = set()

    def fastest(self) -> Candidate | None:
        """Return the fastest candidate that fits, or else the one that is least short, if there is any."""
        if self._best is None:
            self._consider(self.first_options())
        if self._best is None or not self._best.score.fits:
            self._consider(self.leanest_options())
        known = None
        while self._best is not known and self._best is not None and self._best.score.fits:
            known = self._best
            self._consider(self.nearby_options(known))
        return self._best

    def any_that_fits(self) -> Candidate | None:
        """Return a candidate that fits, with no regard for its speed, or None."""
        for options in self.leanest_options():
            hope = self.hope(options, None)
            found = self.settle(options, None) if hope and hope.fits else None
            if found and found.score.fits:
                return found
        return None

    def judge_again(self) -> Candidate | None:
        """Return the best candidate with the best options so far, after the estimate was corrected."""
        best, self._best = self._best, None
        self._hopes.clear()
        self._settled.clear()
        self.forget()
        if best is None:
            return None
        self._consider([best.options])
        if self._best is None or not self._best.score.fits:
            self._consider(self.first_options())
        return self._best

    def _consider(self, choices: Iterable[Options]) -> None:
        hopeful = []
        for options in dict.fromkeys(choices):
            if options not in self._hopes:
                self._hopes[options] = self.hope(options, self._best)
            hope = self._hopes[options]
            if hope and options not in self._settled:
                hopeful.append((hope, options))
        hopeful.sort(key=lambda pair: pair[0])
        for place, (hope, options) in enumerate(hopeful):
            if not beats(hope, self._best) or (place and not hope.fits):
                return
            self._settled.add(options)
            found = self.settle(options, self._best)
            if found and beats(found.score, self._best):
                self._best = found

    @abstractmethod
    def first_options(self) -> Iterable[Options]: ...

    @abstractmethod
    def leanest_options(self) -> Iterable[Options]:
        """Return the options that take least memory."""

    @abstractmethod
    def nearby_options(self, best: Candidate) -> Iterable[Options]: ...

    @abstractmethod
    def hope(self, options: Options, best: Candidate | None) -> Score | None:
        """Return, in little time, a score that these options are not likely to beat. None: they cannot be used."""

    @abstractmethod
    def settle(self, options: Options, best: Candidate | None) -> Candidate | None:
        """Return the best judged candidate with these options. It may give up once that cannot beat `best`."""

    @abstractmethod
    def forget(self) -> None:
        """Drop what rests on the estimate as it was."""
