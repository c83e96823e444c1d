"""The epoch loop: steps, validation, checkpoints and the watch."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastcore_at.engine.averaging import is_warm
from fastcore_at.errors import FastcoreError, InputError, if_memory_runs_out
from fastcore_at.models.checkpoint import Card, read_checkpoint, save_checkpoint
from fastcore_at.training import validation
from fastcore_at.training.board import Board
from fastcore_at.training.feeding import Feeding
from fastcore_at.training.folder import Run, finite_or_none, write_history
from fastcore_at.training.interrupts import Poll, Stopped, deferred_signals
from fastcore_at.training.progress import Display, Pace, clock, training_summary
from fastcore_at.training.settings import Settings
from fastcore_at.training.state import State
from fastcore_at.training.stopwatch import ColdSteps
from fastcore_at.training.usage import Usage
from fastcore_at.training.validation import ROBUST, WATCHED, Validator

# An epoch's end is saved too, unless saving would take over this share of the time.
_SAVING_SHARE = 0.03
_ANOTHER_OUT = "A run that has saved keeps its settings, so other ones need another --out."
_NEVER_FINITE = (
    "The loss was not finite from the first step on, so the rate is not the cause. Look in the method's "
    "loss and the model's outputs for a logarithm or a root of a negative number, or a division by zero."
)


class Diverged(FastcoreError):
    """The weights or the loss are not finite."""


def scores_text(scores: Mapping[str, Any]) -> str:
    names = (name for name in ("clean", "fgsm", ROBUST) if scores.get(name) is not None)
    return " ".join(f"{name} {scores[name]:.1f}" for name in names)


def _watch(scores: Mapping[str, float], pgd: str, samples: int | None) -> dict[str, Any]:
    steps = int(pgd.removeprefix("pgd-"))
    return {"single_step": scores["fgsm"], "pgd": scores[pgd], "pgd_steps": steps, "samples": samples}


def _stored_best(run: Run) -> tuple[float, dict[str, Any]] | None:
    """Read whole, so that a damaged one shows now, and not once the run is over."""
    if not (path := run.tensors_path("best")).exists():
        return None
    card = read_checkpoint(path)[1]
    if not card.validation:
        raise InputError(f"{path} has no scores, so it is not this run's. Move it away.")
    return card.epoch, card.validation


class Loop:
    def __init__(
        self,
        run: Run,
        settings: Settings,
        state: State,
        feeding: Feeding,
        card: Card,
        validator: Validator,
        display: Display,
        held_out: Callable[[], Iterable[tuple[Tensor, Tensor]]],
    ) -> None:
        self._held_out = held_out
        self._run, self._settings, self._state, self._card = run, settings, state, card
        self._engine, self._validator, self._display = state.engine, validator, display
        self._feeding, self._timetable, self._ranks = feeding, feeding.timetable, state.engine.ranks
        # The checkpoint is the record of its own score, so a crash between two writes cannot part them.
        self._best = self._ranks.lead(lambda: _stored_best(run))
        self._poll = Poll(self._ranks)
        self._usage = Usage(self._engine.device, self._ranks.world)
        self._board = Board(run, settings.tensorboard and self._ranks.leads)
        self._signals: list[int] = []
        self._cold = ColdSteps()
        self._saved_at, self._saving_seconds = time.perf_counter(), 0.0

    def train(self, on_first_step: Callable[[], None]) -> None:
        settings, log = self._settings, self._state.log
        self._after_step = on_first_step
        if self._best is None and any("validation" in row for row in log.rows):
            self._display.say("best.safetensors is gone, so only later epochs compete for it.", alarm=True)
        pace = Pace(self._timetable.total, settings.epochs, settings.validations or 1)
        with (
            deferred_signals(self._display.say) as self._signals,
            self._board.opened(log.rows),
            self._display.showing(pace),
            if_memory_runs_out(f"Lower --batch-size, or stream the data with --loader torch. {_ANOTHER_OUT}"),
        ):
            while len(log.rows) < settings.epochs:
                self._train_epoch(len(log.rows))
                self._close_epoch(len(log.rows) + 1)

    def _train_epoch(self, epoch: int) -> None:
        engine, state, timetable = self._engine, self._state, self._timetable
        positions = range(engine.steps - timetable.first_steps[epoch], timetable.length(epoch))
        if not positions:
            # The run stopped while it closed this epoch.
            return
        feed = self._feeding.begin(epoch, positions.start)
        self._display.begin(f"epoch {epoch + 1}/{self._settings.epochs}", feed.order.batch_size)
        earlier, started, start_up = state.log.epoch_seconds, time.perf_counter(), engine.start_up_seconds
        self._usage.restart()
        self._cold.begin_epoch()
        side, skips = timetable.phase_of(epoch).image_size, engine.precision == "fp16"
        overflows = torch.zeros((), dtype=torch.int64, device=engine.device)
        for position in positions:
            began = time.perf_counter() - engine.start_up_seconds
            rate, momentum = timetable.rates(engine.steps)
            for group in state.optimizer.param_groups:
                pull = (
                    {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
                )
                group.update(pull, lr=rate)
            feed.ready(batch := position // timetable.replays)
            engine.prepare(feed, feed.order.sizes[batch])()
            if engine.start_up_seconds != start_up:
                started, start_up = started + engine.start_up_seconds - start_up, engine.start_up_seconds
                self._usage.restart()
            if skips:
                overflows += ~engine.metrics.latest[0].isfinite()
            elif engine.steps == 1 and not self._loss_is_finite():
                raise Diverged(_NEVER_FINITE)
            self._after_step()
            self._after_step = lambda: None
            self._display.stepped(engine.steps, epoch, engine.metrics)
            if engine.device.type == "cpu":
                seconds = time.perf_counter() - engine.start_up_seconds - began
                self._cold.add(side, feed.order.sizes[batch], seconds)
            state.log.epoch_seconds = earlier + time.perf_counter() - started - self._cold.in_epoch
            self._save_if_due()
        if int(overflows) == engine.steps:
            raise Diverged(f"{_NEVER_FINITE} If fp16 overflows, use --precision bf16.")
        self._check_finite(mostly_overflows=2 * int(overflows) > len(positions))
        state.log.epoch_seconds = earlier + time.perf_counter() - started - self._cold.in_epoch

    def _close_epoch(self, epochs_done: int) -> None:
        engine, log = self._engine, self._state.log
        means = engine.metrics.read()
        if log.review is None:
            log.review = tree_map_only(float, finite_or_none, engine.review(self._held_out()))
        row: dict[str, Any] = {
            "epoch": epochs_done,
            "step": engine.steps,
            "lr": self._timetable.rates(engine.steps - 1)[0],
            "train": {name: finite_or_none(value) for name, value in means.items()},
            "attack_success_rate": 100 - means["accuracy"],
            "average_updates": int(engine.average_updates),
            "seconds": log.epoch_seconds,
            "start_up_seconds": engine.start_up_seconds + self._cold.start_up,
            **({"method": log.review} if log.review else {}),
        }
        speed = f"{int(engine.metrics.samples) / max(log.epoch_seconds, 1e-9):,.0f} img/s"
        line = f"epoch {epochs_done}/{self._settings.epochs}  loss {means['loss']:.3f}"
        line += f"  {training_summary(means)}  {speed}"
        if failures := self._feeding.failures():
            row["replaced_images"] = list(failures.values())
            line += f"  {len(failures)} unreadable images replaced"
        with if_memory_runs_out(f"Lower --set val_samples, or --batch-size. {_ANOTHER_OUT}"):
            row |= self._usage.read() | self._inspect(epochs_done)
        if "validation" in row:
            scored = (name for name in ("live", "average") if name in row["validation"])
            line += "".join(f" | {name}: {scores_text(row['validation'][name])}" for name in scored)
        log.rows.append(row)
        log.epoch_seconds, log.review = 0.0, None
        engine.metrics.reset()
        left = self._display.pace.seconds_left(engine.steps, epochs_done)
        self._display.say(f"{line} | {clock(left)} left" if left else line)
        if row["train"]["loss"] is None:
            self._display.say(f"The loss overflowed fp16 in some steps of epoch {epochs_done}.", alarm=True)
        shut = [earlier["train"].get("gate") == 0 for earlier in log.rows]
        if shut[-1] and not any(shut[:-1]) and not self._average_is_warm():
            self._display.say(
                f"Auto-EMA's gate stayed shut for all of epoch {epochs_done}, so the average stands still, "
                f"at {row['average_updates']} updates. Unless the gate opens, the average is not used: the "
                "last checkpoint has the live weights, and so has the best if they score higher."
            )
        if row.get("collapsed") and not any(earlier.get("collapsed") for earlier in log.rows[:-1]):
            self._display.say(
                f"Catastrophic overfitting by epoch {epochs_done}: the model withstands one attack step, "
                "but not ten. The best checkpoint so far is kept.",
                alarm=True,
            )
        cheap = self._saving_seconds <= _SAVING_SHARE * (time.perf_counter() - self._saved_at)
        if all(self._ranks.each(cheap)) or epochs_done == self._settings.epochs:
            self._save()
        # After the save: a report takes the last row to mean that the checkpoints are final.
        self._ranks.lead(lambda: write_history(self._run, log.rows))
        self._board.add(row)

    def _inspect(self, epochs_done: int) -> dict[str, Any]:
        """A quick look for a collapse, or a full validation: when one is due, or to confirm a first alarm."""
        settings, rows = self._settings, self._state.log.rows
        self._display.begin("validating")
        started, due = time.perf_counter(), validation.is_due(epochs_done, settings)
        found: dict[str, Any] = {"collapsed": bool(rows and rows[-1]["collapsed"])}
        if not due and settings.watch_samples:
            attacks, samples = ("fgsm", WATCHED), settings.watch_samples
            scores = self._validator.score(self._weights("live"), attacks, samples, self._between_batches)
            found["watch"] = _watch(scores, WATCHED, samples)
            due = validation.has_collapsed(scores["fgsm"], scores[WATCHED]) and not found["collapsed"]
        if due:
            found["validation"] = self._validate()
            live = found["validation"]["live"]
            found["watch"] = _watch(live, ROBUST, settings.val_samples)
            found["collapsed"] = validation.has_collapsed(live["fgsm"], live[ROBUST])
        seconds = time.perf_counter() - started
        self._display.pace.add_inspection(seconds, full=due)
        return found | {"validation_seconds": seconds}

    def _validate(self) -> dict[str, Any]:
        how = {**self._card.validation, "balanced": self._validator.balanced}
        attacks = {"live": ("clean", "fgsm", ROBUST), "average": ("clean", ROBUST)}
        scores = {
            kind: self._validator.score(self._weights(kind), attacks[kind], None, self._between_batches)
            for kind in (["live", "average"] if int(self._engine.average_updates) else ["live"])
        }
        strictly, epoch = self._settings.select_on == "test", len(self._state.log.rows) + 1
        beats, kind = functools.partial(validation.beats, samples=how["samples"]), "live"
        # Only an average that still lags pays in clean accuracy for its lead.
        if "average" in scores and beats(
            scores["average"], scores["live"], strictly=strictly or self._average_is_warm(), same_epoch=True
        ):
            kind = "average"
        # After a crash, epochs that the best has already beaten may be run again.
        if self._best is None or (
            epoch > self._best[0] and beats(scores[kind], self._best[1], strictly=strictly, same_epoch=False)
        ):
            self._best = epoch, scores[kind]
            self._write("best", self._card_now(kind, {**how, **scores[kind]}))
        return {**how, **scores}

    def _average_is_warm(self) -> bool:
        return is_warm(self._engine.method, int(self._engine.average_updates))

    def _weights(self, kind: str) -> Mapping[str, Tensor]:
        if kind == "live":
            return self._state.model.state_dict()
        return self._engine.averaged_state_dict(self._state.model)

    def _card_now(self, kind: str, scores: dict[str, Any]) -> Card:
        epoch = round(self._timetable.epochs_after(self._engine.steps), 3)
        return dataclasses.replace(self._card, weights=kind, epoch=epoch, validation=scores)

    def _write(self, name: str, card: Card) -> None:
        weights = self._weights(card.weights)
        self._ranks.lead(lambda: save_checkpoint(self._run.tensors_path(name), weights, card))

    def _between_batches(self) -> None:
        """Ranks differ in their numbers of validation batches, so they cannot meet between two."""
        if not self._ranks.joined:
            self._save_if_due()

    def _save_if_due(self) -> None:
        is_late = time.perf_counter() - self._saved_at >= self._settings.save_every
        stops, is_late = self._poll(bool(self._signals), is_late)
        if stops or is_late:
            self._save()
        if stops:
            raise Stopped(
                f"Stopped and saved at step {self._engine.steps}.", "The same command resumes the run."
            )

    def _last_card(self) -> Card:
        kind, rows = "average" if self._average_is_warm() else "live", self._state.log.rows
        latest = rows[-1].get("validation", {}) if rows and rows[-1]["step"] == self._engine.steps else {}
        how = {key: value for key, value in latest.items() if key not in ("live", "average")}
        return self._card_now(kind, {**how, **latest.get(kind, {})})

    def mend(self) -> None:
        """Bring the files that follow from a restored state into line with it, if they lag or are damaged."""
        card, path = self._last_card(), self._run.tensors_path("last")

        def is_current() -> bool:
            with contextlib.suppress(InputError, FileNotFoundError):
                stored = read_checkpoint(path)[1]
                return (stored.epoch, stored.validation) == (card.epoch, card.validation)
            return False

        if not self._ranks.lead(is_current):
            self._write("last", card)
        self._ranks.lead(lambda: write_history(self._run, self._state.log.rows))

    def _save(self) -> None:
        self._check_finite()
        started = time.perf_counter()
        # First, since `mend` can make the other files from it.
        self._state.save(self._run.tensors_path("resume"))
        self._write("last", self._last_card())
        self._saved_at = time.perf_counter()
        self._saving_seconds = self._saved_at - started

    def _loss_is_finite(self) -> bool:
        """At every step of this epoch so far. The sum is that of all ranks."""
        return math.isfinite(self._engine.metrics.sums[0])

    def _check_finite(self, mostly_overflows: bool = False) -> None:
        """fp16 skips a step that overflows, so there a few such losses do no harm."""
        if not self._state.is_finite():
            what = "weights"
        elif mostly_overflows or not (self._engine.precision == "fp16" or self._loss_is_finite()):
            what = "loss"
        else:
            return
        raise Diverged(
            f"The {what} became non-finite by step {self._engine.steps}, so the run stopped. "
            f"Its earlier checkpoints are untouched. Try a lower --lr, or --set clip_norm=10. {_ANOTHER_OUT}"
        )
