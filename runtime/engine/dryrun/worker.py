"""The process that counts: one JSON order per line in, one JSON answer per line out.

It is a process of its own because a failed assertion in the engine kills it.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

from runtime.engine.dryrun.abi import BuftOverride, load_library
from runtime.engine.dryrun.cards import CPU, VirtualCards

Order = dict[str, Any]
Rows = dict[str, list[int]]  # by device: model, context and compute bytes

_HOST = "Host"
_LOG_ERROR = 4  # ggml_log_level
_LOAD_MODE_NONE = 0  # any other mode maps the file, which aborts under no_alloc
_MAX_DEVICES = 16  # llama_max_devices


class RefusedError(Exception):
    """The engine would not make this model or context."""


class Worker:
    def __init__(self, folder: Path) -> None:
        self._library = library = load_library(folder)
        self._errors: list[str] = []
        self._log = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(self._keep_error)
        library.llama_log_set(self._log, None)
        if not library.ggml_backend_dev_by_type(CPU):
            library.ggml_backend_load_all_from_path(os.fsencode(folder))
        library.llama_backend_init()

    def _keep_error(self, level: int, text: bytes, _: int) -> None:
        if level == _LOG_ERROR:
            self._errors.append(text.decode(errors="replace").strip())

    def answer(self, order: Order) -> dict[str, object]:
        self._errors.clear()
        try:
            return self._count(order, VirtualCards(self._library, order["cards"]))
        except RefusedError:
            return {"refused": self._errors[0] if self._errors else "no reason given"}

    def _count(self, order: Order, cards: VirtualCards) -> dict[str, object]:
        with contextlib.ExitStack() as stack:
            model = drafter = stack.enter_context(self._model(order["model"], cards))
            if (draft := order.get("draft")) and draft["model"]:
                drafter = stack.enter_context(self._model(draft["model"], cards))
            counts = self._count_contexts(order, model, drafter, cards)
            fusion = {}
            if order["fusion"]:
                cards.fusing = True
                fusion = _growth(counts, self._count_contexts(order, model, drafter, cards))
        if projector := order.get("projector"):
            counts["projector"] = self._projector(projector, cards)
        return {"counts": counts, "fusion": fusion, "refused_attention": cards.refused_attention}

    def _count_contexts(self, order: Order, model: int, drafter: int, cards: VirtualCards) -> dict[str, Rows]:
        with self._context(model, order["context"]) as context:
            counts = {"main": self._rows(context, cards)}
            if draft := order.get("draft"):
                with self._context(drafter, draft["context"] | {"ctx_other": context}) as drafting:
                    rows = self._rows(drafting, cards)
                counts["draft"] = rows if draft["model"] else {name: [0, *row[1:]] for name, row in rows.items()}
        return counts

    @contextlib.contextmanager
    def _model(self, order: Order, cards: VirtualCards) -> Iterator[int]:
        library = self._library
        targets = cards.buffer_types | {_HOST: library.ggml_backend_cpu_buffer_type()}
        rules = [BuftOverride(pattern.encode(), targets[device]) for pattern, device in order["rules"]]
        params = _with(library.llama_model_default_params(), order["params"])
        params.no_alloc, params.load_mode = True, _LOAD_MODE_NONE
        params.devices = (c_void_p * (_MAX_DEVICES + 1))(*(cards.devices[name] for name in order["devices"]))
        params.tensor_split = (c_float * _MAX_DEVICES)(*order["tensor_split"])
        if rules:
            params.tensor_buft_overrides = (BuftOverride * (len(rules) + 1))(*rules)
        if not (model := library.llama_model_load_from_file(os.fsencode(order["path"]), params)):
            raise RefusedError
        try:
            yield model
        finally:
            library.llama_model_free(model)

    @contextlib.contextmanager
    def _context(self, model: int, values: Order) -> Iterator[int]:
        params = _with(self._library.llama_context_default_params(), values)
        if not (context := self._library.llama_init_from_model(model, params)):
            raise RefusedError
        try:
            yield context
        finally:
            self._library.llama_free(context)

    def _rows(self, context: int, cards: VirtualCards) -> Rows:
        breakdown = getattr(self._library, "_Z26llama_get_memory_breakdownPK13llama_context")(context)  # noqa: B009
        return _by_device(breakdown.rows(3), cards.buffer_types)

    def _projector(self, order: Order, cards: VirtualCards) -> Rows:
        params = self._library.mtmd_context_params_default()
        params.device = cards.devices.get(order["device"])
        params.use_gpu = params.device is not None
        measure = getattr(self._library, "_Z21mtmd_get_memory_usagePKc19mtmd_context_params")  # noqa: B009
        totals = measure(os.fsencode(order["path"]), params).rows(1)
        return _by_device({device: [total, 0, 0] for device, (total,) in totals.items()}, cards.devices)


def _with(params: Any, values: Order) -> Any:
    for name, value in values.items():
        getattr(params, name)  # a struct would take a misspelt field without complaint
        setattr(params, name, value)
    return params


def _growth(plain: dict[str, Rows], fused: dict[str, Rows]) -> dict[str, int]:
    """Return how much more each device needs. Less is not credited, since the user can turn fusion off."""
    growth: dict[str, int] = {}
    for part, rows in fused.items():
        for device, row in rows.items():
            growth[device] = growth.get(device, 0) + max(0, sum(row) - sum(plain[part].get(device, ())))
    return growth


def _by_device(rows: dict[int, list[int]], addresses: dict[str, int]) -> Rows:
    """Whatever is not a card's is in RAM: pinned, plain and repacked alike."""
    names = {address: name for name, address in addresses.items()}
    totals: Rows = {}
    for address, row in rows.items():
        name = names.get(address, _HOST)
        totals[name] = [sum(pair) for pair in zip(totals.get(name, [0, 0, 0]), row, strict=True)]
    return totals


def _die_on_callback_error(unraisable: Any) -> None:
    """ctypes would go on with a made-up result, and so with a wrong count."""
    sys.stderr.write(f"a virtual card failed: {unraisable.exc_value!r}\n")
    os._exit(1)


def main(folder: str) -> None:
    import resource  # not on Windows, where the worker then fails like any other that cannot start

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.unraisablehook = _die_on_callback_error
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the engine prints must not land among the answers
    counter = Worker(Path(folder))
    for line in sys.stdin:
        answers.write(json.dumps(counter.answer(json.loads(line))) + "\n")
        answers.flush()
