"""Links that open a task's report, and what that report links to, without the token.

A browser sends no `Authorization` header when it follows a link. So the link itself carries a ticket, which is good
for one task's reports and logs, and for a day or two.
"""

import hmac
import re
import time
from dataclasses import dataclass
from pathlib import Path

_DAY = 24 * 3600
_LINKED_FILE = re.compile(r"([^./][^/]*/)?(report\.html|trials/\d+/[^/]+\.log)")  # within a job of a sweep, or not


@dataclass(frozen=True)
class ReportLinks:
    """Makes and checks links. They hold through a restart, and end when the token changes."""

    token: str

    def to_folder(self, task_id: str) -> str:
        """Gives the address of a task's folder, relative to the service's."""
        return f"reports/{task_id}/{self._ticket(task_id, _today())}/"

    def is_valid(self, task_id: str, ticket: str) -> bool:
        """Tells whether a ticket was made for this task, today or yesterday."""
        tickets = [self._ticket(task_id, day) for day in (_today(), _today() - 1)]
        return any(hmac.compare_digest(ticket.encode(), each.encode()) for each in tickets)

    def _ticket(self, task_id: str, day: int) -> str:
        return hmac.digest(self.token.encode(), f"{task_id} {day}".encode(), "sha256").hex()[:32]


def linked_file(folder: Path, name: str) -> Path | None:
    """Gives the report or the log of that name in a task's folder, or None if there is no such file."""
    if not name.isprintable() or not _LINKED_FILE.fullmatch(name):
        return None
    try:
        path = (folder / name).resolve(strict=True)
    except OSError:
        return None
    return path if path.is_relative_to(folder.resolve()) and path.is_file() else None


def _today() -> int:
    return int(time.time() // _DAY)
