"""A config as JSON text, in any encoding that JSON allows."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from exeunt.charts._errors import ChartError, brief

LARGEST = 5 * 2**20


def decode(text: str | bytes) -> Any:
    if len(text) > LARGEST:
        raise ChartError(
            f"The config is over {LARGEST // 2**20} MiB. Split it into child machines."
        )
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ChartError(f"This is not JSON. {error.msg}.", place) from None
    except UnicodeDecodeError as error:
        raise ChartError("This is not Unicode. Save it as UTF-8.", f"byte {error.start}") from None
    except RecursionError:
        raise ChartError("The config is nested too deeply.") from None
    except ChartError:
        raise
    except ValueError:
        raise ChartError("The config has a number with too many digits.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, which would silently hide the earlier state or event of that name."""
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ChartError(f"The key {brief(key)} stands twice beside {brief(list(found))}.")
    return found
