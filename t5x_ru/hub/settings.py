"""Settings of `config.json` that would make another network than ours."""

from typing import Any

from t5x_ru.errors import UserError


def require_usual(settings: dict[str, Any], **usual: Any) -> None:
    for name, value in usual.items():
        if settings.get(name, value) != value:
            raise UserError(
                f"Its {name} is {settings[name]!r}, and only {value!r} is supported; use another model."
            )
