"""One function call in a process of its own. The answer comes back through a file."""

import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from autotune.spec.errors import BadInput
from autotune.store.atomic import write_json


def perform(request: Path) -> NoReturn:
    status = 1
    try:
        call = json.loads(request.read_bytes())
        try:
            answer = {"value": pkgutil.resolve_name(call["function"])(*call["arguments"])}
        except BadInput as error:
            answer = {"bad_input": str(error)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        write_json(answer_file(request), answer)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # an ordinary exit is slow with torch loaded, and gloo can abort in it


def answer_file(request: Path) -> Path:
    return request.with_suffix(".answer")


if __name__ == "__main__":
    perform(Path(sys.argv[1]))
