"""One function call in a process of its own. The answer comes back through a file."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from autotune.spec.atomic import write_json
from autotune.spec.errors import BadInput, BadKey
from autotune.worker import call


def perform(request: Path) -> NoReturn:
    """Answers the call in a request's file, and ends the process."""
    status = 1
    try:
        message = json.loads(request.read_bytes())
        write_json(answer_file(request), _answer(message))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # an ordinary exit is slow with torch loaded, and gloo can abort in it


def _answer(message: dict[str, Any]) -> dict[str, Any]:
    """Gives the call's value, or its error in a form from which the tuner can raise it again."""
    try:
        return {"value": call.answer(message)}
    except BadKey as error:
        return {"bad_key": [error.key, error.problem]}
    except BadInput as error:
        return {"bad_input": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def answer_file(request: Path) -> Path:
    """Gives the file in which a request's answer is left."""
    return request.with_suffix(".answer")


if __name__ == "__main__":
    perform(Path(sys.argv[1]))
