"""Where a model's own code is, and what makes it the same code. Nothing here runs it."""

import hashlib
import re
from pathlib import Path

from autotune.inputs.job import Job
from autotune.inputs.text.files import read_text
from autotune.spec.data import Config
from autotune.spec.own_code import code_references

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:\s*import\s+)?([\w.]+)", re.MULTILINE)


def code_place(job: Job) -> str | None:
    """Gives the Hub id or the absolute folder from which the job lets the model's code run."""
    if not job.trust_remote_code:
        return None
    if isinstance(job.model, dict):  # a config that stands alone has only the repositories that it names
        references = code_references(job.model.get("auto_map")).values()
        return next((reference.repository for reference in references if reference.repository), None)
    if not isinstance(job.model, str):
        return None
    path = Path(job.model).absolute()
    if path.is_file():
        return str(path.parent)
    return str(path) if path.is_dir() else job.model


def own_code_digest(job: Job, model: Config) -> str | None:
    """Gives a digest of the code that may run, or None if there is none. Code on the Hub counts by its Hub id."""
    place = code_place(job)
    references = code_references(model.get("auto_map")).values()
    if not place or not references:
        return None
    texts = [place]
    if Path(place).is_dir():
        texts = _sources(Path(place), [reference.module for reference in references if not reference.repository])
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()


def _sources(folder: Path, modules: list[str]) -> list[str]:
    """Gives the text of these modules, and of those that they import from beside them."""
    sources: dict[Path, str] = {}
    waiting = [folder / f"{module}.py" for module in modules]
    while waiting:
        path = waiting.pop()
        if path in sources or not path.is_file():
            continue
        sources[path] = read_text(path)
        imported = _RELATIVE_IMPORT.findall(sources[path])
        waiting += [path.parent / f"{name.strip('.').replace('.', '/')}.py" for name in imported]
    return [sources[path] for path in sorted(sources)]
