"""Loads the settings while collecting errors, so that one faulty setting does not hide the others."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from omlx.core.config import model_settings, parsers, settings
from omlx.core.config.settings import RawSetting, Settings
from omlx.core.errors import OmlxError

MASK = "********"
MODEL_SETTINGS = tuple(field.name for field in fields(model_settings.ModelSettings))


@dataclass(frozen=True)
class LenientConfig:
    """The settings and their errors. `raw` includes the faulty values, and `settings` has defaults in their place."""

    raw: dict[str, RawSetting]
    settings: Settings
    models: dict[str, dict[str, Any]]
    problems: list[str]

    def source(self, name: str) -> str:
        if name not in self.raw:
            return "default"
        return self.raw[name].source if self.raw[name].source == settings.variable(name) else "config.toml"

    def texts(self, name: str) -> list[str]:
        """Return a setting's values as the user wrote them, or its default as text. A secret is masked."""
        declaration, default = settings.DECLARATIONS[name], getattr(Settings(), name)
        if name not in self.raw:
            values = default if declaration.repeated else () if default is None else (default,)
            return [_format_default(value, declaration.metavar) for value in values]
        if declaration.parse is parsers.secret:
            return [MASK]
        return [text.lower() if declaration.parse is parsers.switch else text for text in self.raw[name].texts]


def load_config_leniently() -> LenientConfig:
    problems: list[str] = []
    config, known, valid = {}, {}, {}

    @contextlib.contextmanager
    def collect_errors() -> Iterator[None]:
        try:
            yield
        except OmlxError as error:
            if str(error) not in problems:
                problems.append(str(error))

    with collect_errors():
        config = settings.read_config()
    for key, value in config.items():
        with collect_errors():
            choice = settings.from_config({key: value})
            known[key] = value
            settings.resolve(choice)
    raw = settings.raw_settings({}, known)
    for name in raw:
        with collect_errors():
            settings.resolve({name: raw[name]})
            valid[name] = raw[name]
    with collect_errors():
        model_settings.parse(config)
    tables = config["models"] if isinstance(config.get("models"), dict) else {}
    models = {name: table for name, table in tables.items() if isinstance(table, dict)}
    return LenientConfig(raw, settings.resolve(valid), models, problems)


def _format_default(value: object, metavar: str) -> str:
    if metavar == "TIME" and isinstance(value, int | float):
        return "forever" if math.isinf(value) else f"{value:g}s" if value % 60 else f"{value / 60:g}m"
    return str(value).lower() if isinstance(value, bool) else str(value)
