"""Replicas that pull units of work until a shard is done. They read and write the rows themselves."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from omni_batch.cluster.replica import Beat, Replica, ReplicaLost, Start
from omni_batch.cluster.units import Units
from omni_batch.config.function import pickled_with_functions
from omni_batch.errors import RunError
from omni_batch.plan import Plan
from omni_batch.runner.fail_fast import FirstRowsFailed
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.store.lease import HEARTBEAT_S

POLL_S = 0.05
# Of the 10 s that a signal allows, the rest is for the summary.
STOP_TIMEOUT_S = 7.0

Launcher = Callable[[Start], Replica]


@dataclass
class _Seat:
    """A replica and its state. A restarted replica gets a new `_Seat`."""

    replica: Replica
    index: int
    losses: int = 0  # restarts since this replica last finished a row
    last_loss: str = ""
    is_up: bool = False
    loaded: bool = False
    silent_s: float = 0
    units: list[range] = field(default_factory=list)
    is_idle: bool = True
    asks: bool = False
    rows: float = 0
    busy_s: float = 0


class Fleet:
    def __init__(
        self, plan: Plan, launchers: Sequence[Launcher], rows_to_compute: int, meter: SharedMeter
    ) -> None:
        self._plan, self._launchers, self._meter = plan, launchers, meter
        job = plan.job
        # Data given from Python is in the opened source already.
        lean = job.model_copy(update={"source": job.source.model_copy(update={"data": None})})
        pickled = pickled_with_functions(replace(plan, job=lean))
        self._start = Start(pickled, rows_to_compute // len(launchers), os.getcwd())
        self._seats: dict[int, _Seat] = {}  # by index, less those that were given up

    def run(self, rows: range) -> None:
        """A stage at a time, so that no replica changes models more often than the job does."""
        try:
            for index, launch in enumerate(self._launchers):
                self._seats[index] = _Seat(launch(self._start), index)
            for stage in range(len(self._plan.job.stages)):
                with closing(Units(self._plan, stage, rows, len(self._seats))) as units:
                    self._run_stage(stage, rows, units)
            for seat in self._seats.values():
                if seat.losses:  # the others finished while it was still being restarted
                    self._meter.note_failed_replica(seat.index, seat.last_loss)
        finally:
            self._stop()

    def _run_stage(self, stage: int, rows: range, units: Units) -> None:
        job, seats = self._plan.job, self._seats.values()
        self._meter.begin(job.stages[stage].name, len(rows), units.committed, job.run.retry_errors)
        for seat in seats:
            seat.rows = seat.busy_s = 0
        ticked = time.monotonic()
        while units or not all(seat.is_idle for seat in seats):
            time.sleep(POLL_S)
            # A pause of this process is no fault of the replicas.
            elapsed_s, ticked = min(time.monotonic() - ticked, 1), time.monotonic()
            for seat in list(seats):
                try:
                    self._follow(seat, units, elapsed_s)
                except ReplicaLost as lost:
                    self._replace(seat, units, f"replica {seat.index} {lost}")
                if self._seats.get(seat.index) is seat and seat.is_up and (seat.is_idle or seat.asks):
                    self._supply(seat, units)
            if all(not seat.is_up and seat.silent_s > job.run.startup_timeout_s for seat in seats):
                raise RunError(
                    f"no replica came up in run.startup_timeout_s={job.run.startup_timeout_s:g} s."
                )
            self._meter.show(any(seat.loaded for seat in seats))

    def _supply(self, seat: _Seat, units: Units) -> None:
        if unit := units.take(seat.rows / max(seat.busy_s, 1)):
            seat.units.append(unit.rows)
            seat.is_idle = False
        if unit or seat.asks:
            seat.replica.send(unit)
        seat.asks = False

    def _follow(self, seat: _Seat, units: Units, elapsed_s: float) -> None:
        seat.silent_s += elapsed_s
        seat.busy_s += elapsed_s if seat.units and seat.loaded else 0
        beats = seat.replica.beats()
        for beat in beats:
            self._count(seat, beat)
        for beat in beats:
            if beat.error and (beat.loaded or isinstance(beat.error, FirstRowsFailed)):
                raise beat.error
            if beat.error:  # its engine cannot start, which may be the fault of its device alone
                self._give_up(seat, units, beat.error)
                return
            if beat.ended:
                seat.units.remove(beat.ended)
                units.end(beat.ended)
            seat.asks, seat.is_idle = seat.asks or beat.asks, seat.is_idle or beat.is_idle
            while seat.is_idle and seat.units:  # it found them held by another process
                units.put_back(seat.units.pop(), HEARTBEAT_S)
        if seat.is_up and seat.silent_s > (limit := self._plan.job.cluster.silence_timeout_s):
            raise ReplicaLost(f"gave no sign of life for {limit:g} s")

    def _count(self, seat: _Seat, beat: Beat) -> None:
        self._meter.add(beat.counts, len(self._seats))
        seat.is_up, seat.loaded, seat.silent_s = True, beat.loaded, 0
        if rows := beat.counts.get("rows"):
            seat.rows, seat.losses = seat.rows + rows, 0

    def _replace(self, seat: _Seat, units: Units, cause: str) -> None:
        if seat.losses >= self._plan.job.run.max_restarts:
            self._give_up(seat, units, RunError(f"{cause}. Gave up after {seat.losses + 1} tries in a row."))
            return
        self._end(seat, units)
        self._meter.note_restart(cause)
        self._seats[seat.index] = _Seat(
            self._launchers[seat.index](self._start), seat.index, seat.losses + 1, cause
        )

    def _give_up(self, seat: _Seat, units: Units, error: Exception) -> None:
        """Drop a replica, and leave its rows to the others. If it was the last, the job fails."""
        if len(self._seats) == 1:
            raise error
        self._end(self._seats.pop(seat.index), units)
        self._meter.note_failed_replica(seat.index, str(error))

    def _end(self, seat: _Seat, units: Units) -> None:
        seat.replica.kill()
        for rows in seat.units:
            units.put_back(rows)

    def _stop(self) -> None:
        running = [seat for seat in self._seats.values() if seat.is_up]
        deadline = time.monotonic() + STOP_TIMEOUT_S
        try:
            for seat in running:
                seat.replica.stop()
            while (running := list(filter(self._is_still_stopping, running))) and time.monotonic() < deadline:
                time.sleep(POLL_S)
        finally:
            for seat in self._seats.values():
                seat.replica.kill()

    def _is_still_stopping(self, seat: _Seat) -> bool:
        with suppress(ReplicaLost):
            for beat in seat.replica.beats():
                self._count(seat, beat)
            return True
        return False
