"""Reads the settings from the arguments of apply() and from environment variables."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .errors import SettingsError
from .startup import OFF, ON, VARIABLE

PREFIX = f"{VARIABLE}_"
# No config shows the causes of these stops, so they are no patches. `disable` takes their names too.
STOPS = ("dead-parameters", "late-apply", "late-thaw", "offload-optimizer", "stock-checkpoint", "uneven-groups")
OF_THE_AUDIT = ("audit-stop", "fp32-reduction")  # It takes these too, which act on what the audit has measured.


@dataclass(frozen=True)
class Settings:
    """Each field is an argument of apply(), and in capitals after "DS_GRADFIX_" an environment variable."""

    disable: tuple[str, ...] = ()
    enable: tuple[str, ...] = ()
    grad_norm: str = "post_clip"
    max_skipped_steps: int = 50
    audit_every: int = 1000
    strict: bool = False
    observe: bool = False
    layer_norms_every: int = 0
    skip_spikes: float = 0.0
    journal: str | None = None

    def word_stop(self, name: str, cause: str) -> str:
        """Returns the error's text, or the warning's if these settings let the run go on."""
        if name in self.disable:
            return cause
        if self.observe:
            return f"{cause} Without observe, the plugin would stop this run."
        return f"{cause} The plugin stops such a run. To run it anyway, set disable={name}."


def load_settings(
    arguments: Mapping[str, object],
    environ: Mapping[str, str],
    patches: Collection[str],
    integrations: Collection[str] = (),
) -> Settings:
    """Arguments win over variables. An empty variable counts as unset."""
    parsers: dict[str, Callable[[str, object], Any]] = {
        "disable": lambda label, value: _patch_names(label, value, [*patches, *integrations, *STOPS, *OF_THE_AUDIT]),
        "enable": lambda label, value: _patch_names(label, value, patches),
        "grad_norm": _norm_kind,
        "max_skipped_steps": _count,
        "audit_every": _count,
        "strict": _switch,
        "observe": _switch,
        "layer_norms_every": _count,
        "skip_spikes": _factor,
        "journal": _folder,
    }
    variables = {PREFIX + field.name.upper(): field.name for field in fields(Settings)}
    _switch(VARIABLE, environ.get(VARIABLE, ""))  # Start-up takes any unknown value for "on", so it is refused here.
    values = {}
    for variable, text in environ.items():
        if variable.startswith(PREFIX) and text.strip():
            name = variables[_known("variable", variable, variables)]
            if name not in arguments:
                values[name] = parsers[name](variable, text)
    for name, value in arguments.items():
        values[name] = parsers[_known("setting", name, parsers)](name, value)
    settings = Settings(**values)
    if both := sorted(set(settings.disable) & set(settings.enable)):
        raise SettingsError(f"{', '.join(both)}: listed in both disable and enable. Remove it from one.")
    return settings


def _known(kind: str, name: str, choices: Collection[str]) -> str:
    if name in choices:
        return name
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise SettingsError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def _patch_names(label: str, value: object, patches: Collection[str]) -> tuple[str, ...]:
    # Slurm's launcher joins variables with commas, so a colon separates names too.
    names = re.split(r"[,:\s]+", value) if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise SettingsError(f"{label} is {value!r}, but takes patch names. Choose from: {', '.join(patches)}.")
    return tuple(sorted({_known(f"patch in {label}:", str(name), patches) for name in names if name}))


def _norm_kind(label: str, value: object) -> str:
    return _known(f"value of {label}:", str(value).strip().lower(), ("post_clip", "pre_clip"))


def _count(label: str, value: object) -> int:
    if not re.fullmatch(r"[0-9]+", str(value).strip()):
        raise SettingsError(f"{label} is {value!r}, but takes a whole number of steps, or 0 for never.")
    return int(str(value))


def _factor(label: str, value: object) -> float:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?(e\+?[0-9]{1,2})?", text) or 0 < float(text) <= 1:
        raise SettingsError(f"{label} is {value!r}, but takes a factor above 1, such as 10, or 0 for never.")
    return float(text)


def _folder(label: str, value: object) -> str | None:
    if value is not None and not isinstance(value, (str, os.PathLike)):
        raise SettingsError(f"{label} is {value!r}, but takes the path of a folder.")
    return os.fsdecode(value) if value else None


def _switch(label: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ON + OFF:
        raise SettingsError(f"{label} is {value!r}. Choose from: {', '.join(filter(None, ON + OFF))}.")
    return word in ON
