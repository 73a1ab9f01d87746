"""The service's queue and schedules, in SQLite. What it has accepted is on disk before it says so."""

import contextlib
import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from autotune.inputs.sweep import Sweep
from autotune.service.submission import Submission, as_a_file, describe_keys
from autotune.service.windows import window_after
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, explain, is_full_disk
from autotune.spec.outcome import FORMAT
from autotune.spec.sweep_summary import UnixTime

# These are far above real use. They keep a client that has gone wrong from filling the disk.
MAX_WAITING = 100
MAX_SCHEDULES = 100
ADVICE_ON_DAMAGE = (
    "Restore it, or move it away and start the service again with an empty queue and no schedules. "
    "The results stay in their folders."
)
Kind = Literal["job", "sweep"]
TaskStatus = Literal["queued", "running", "ok", "nothing_fits", "failed", "cancelled"]

_TABLES = """
CREATE TABLE IF NOT EXISTS tasks (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
    content TEXT NOT NULL, status TEXT NOT NULL, reason TEXT, schedule TEXT,
    created_at REAL NOT NULL, started_at REAL, ended_at REAL, deadline REAL, is_bad_input INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS schedules (id TEXT PRIMARY KEY, content TEXT NOT NULL, handled REAL NOT NULL, missed REAL);
CREATE TABLE IF NOT EXISTS submissions (id TEXT PRIMARY KEY, description TEXT NOT NULL, note TEXT, text TEXT NOT NULL);
"""
# One that a stop cut off comes first, then one that a window waits for, then the oldest.
_IN_THEIR_TURN = "ORDER BY status = 'running' DESC, deadline IS NULL, position"
_ALL_BUT_CONTENT = "id, kind, name, status, reason, schedule, created_at, started_at, ended_at, deadline, is_bad_input"


class Full(Exception):
    """The queue, or the list of schedules, has no room for another."""


class Task(Data):
    """A job or a sweep that the service has accepted. Times are Unix times."""

    id: str
    kind: Kind
    name: str
    status: TaskStatus
    reason: str | None = None
    schedule: str | None = None  # that started it
    created_at: UnixTime
    started_at: UnixTime | None = None
    ended_at: UnixTime | None = None
    deadline: UnixTime | None = None  # the end of its schedule's window
    is_bad_input: bool = False  # it failed on what only its model or the devices could show


class StoredSchedule(Data):
    """A sweep that the service repeats, and how far it has come."""

    id: str
    content: Config
    handled: UnixTime  # windows that start after this are still to come
    missed: UnixTime | None  # the latest start that was missed


class State:
    """The database. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.row_factory = sqlite3.Row
            found = self._database.execute("PRAGMA user_version").fetchone()[0]
            if found > FORMAT:
                raise BadInput(f"{path}: has format {found}, from a newer release. Upgrade deepspeed-autotune.")
            self._database.executescript(f"{_TABLES} PRAGMA user_version = {FORMAT};")
            self._check_rows()
        except BadInput:
            raise
        except sqlite3.DatabaseError as error:
            if is_full_disk(error):
                raise BadInput(explain(error)) from None
            raise BadInput(f"{path}: cannot be opened ({error}). {ADVICE_ON_DAMAGE}") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise BadInput(f"{path}: is damaged. {ADVICE_ON_DAMAGE}") from None

    def _check_rows(self) -> None:
        """Reads all that the service will need, so that damage shows at the start and not in a request."""
        if self._database.execute("PRAGMA quick_check").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("its pages are damaged")
        for task in self._tasks(""):
            if task.status in ("queued", "running"):
                self.content(task.id)
        for schedule in self.schedules():
            sweep = Sweep(**schedule.content)
            if not sweep.cron:
                raise ValueError(schedule.id)
            window_after(sweep, schedule.handled)

    def submit(self, kind: Kind, name: str, content: Config, submission: Submission | None = None) -> Task:
        """Adds a task to the end of the queue."""
        with self._transaction() as database:
            if database.execute("SELECT count(*) FROM tasks WHERE status = 'queued'").fetchone()[0] >= MAX_WAITING:
                raise Full(f"The queue is full: {MAX_WAITING} are waiting. Try again later, or cancel one.")
            task = _insert(database, kind, name, content)
            _keep(database, task.id, submission)
            return task

    def task(self, id: str) -> Task | None:
        """Gives the task with this id, if there is one."""
        return next(iter(self._tasks("WHERE id = ?", id)), None)

    def tasks(self, kind: Kind | None, limit: int, offset: int) -> list[Task]:
        """Gives a page of the tasks of one kind or of both, the newest first."""
        return self._tasks(
            "WHERE kind = coalesce(?, kind) ORDER BY position DESC LIMIT ? OFFSET ?", kind, limit, offset
        )

    def count(self) -> int:
        """Counts all tasks."""
        with self._transaction() as database:
            return int(database.execute("SELECT count(*) FROM tasks").fetchone()[0])

    def places(self) -> dict[str, int]:
        """Gives each waiting task's place in the queue by its id. The next to start has place 1."""
        waiting = self._tasks(f"WHERE status = 'queued' {_IN_THEIR_TURN}")
        return {task.id: place for place, task in enumerate(waiting, 1)}

    def ended_runs(self, schedule_id: str, limit: int) -> list[Task]:
        """Gives the latest runs of a schedule that have ended, the oldest first."""
        clause = "WHERE schedule = ? AND ended_at IS NOT NULL ORDER BY position DESC LIMIT ?"
        return self._tasks(clause, schedule_id, limit)[::-1]

    def description(self, task: Task) -> str:
        """Gives a task's main keys in one line. That of a task from release 0.1.0 is made from its content."""
        stored = self._submitted("description", task.schedule or task.id)
        return describe_keys(as_a_file(self.content(task.id))) if stored is None else stored

    def note(self, task: Task) -> str | None:
        """Gives what the service said about a task when it was submitted."""
        return self._submitted("note", task.id)

    def task_text(self, task: Task) -> str:
        """Gives a task as it was submitted, or else as it is stored."""
        return self._submitted("text", task.schedule or task.id) or Submission.of(as_a_file(self.content(task.id))).text

    def schedule_text(self, schedule: StoredSchedule) -> str:
        """Gives a schedule as it was submitted, or else as it is stored."""
        return self._submitted("text", schedule.id) or Submission.of(as_a_file(schedule.content)).text

    def content(self, id: str) -> Config:
        """Gives the job or the sweep that a task runs."""
        with self._transaction() as database:
            return dict(json.loads(database.execute("SELECT content FROM tasks WHERE id = ?", (id,)).fetchone()[0]))

    def take(self) -> Task | None:
        """Starts the next task."""
        for task in self._tasks(f"WHERE status IN ('queued', 'running') {_IN_THEIR_TURN} LIMIT 1"):
            start = "UPDATE tasks SET status = 'running', started_at = coalesce(started_at, ?)"
            if self._change(f"{start} WHERE id = ? AND status = ?", time.time(), task.id, task.status):
                return task
        return None

    def end(self, id: str, status: TaskStatus, reason: str | None, is_bad_input: bool) -> None:
        """Records how a task ended. One that was cancelled stays so."""
        ending = "UPDATE tasks SET status = iif(status = 'cancelled', status, ?), reason = ?, is_bad_input = ?"
        self._change(f"{ending}, ended_at = ? WHERE id = ?", status, reason, is_bad_input, time.time(), id)

    def cancel(self, id: str) -> None:
        """Cancels a task. One that is running gets its `ended_at` once its best so far is saved."""
        cancelling = "UPDATE tasks SET status = 'cancelled', ended_at = iif(status = 'queued', ?, NULL)"
        self._change(f"{cancelling} WHERE id = ? AND status IN ('queued', 'running')", time.time(), id)

    def end_cancelled(self) -> None:
        """Ends the tasks that the service was still stopping when it was stopped itself."""
        self._change("UPDATE tasks SET ended_at = ? WHERE status = 'cancelled' AND ended_at IS NULL", time.time())

    def add_schedule(self, content: Config, submission: Submission | None = None) -> StoredSchedule:
        """Stores a schedule, whose first start is the next one from now."""
        schedule = StoredSchedule(id=_new_id(), content=content, handled=time.time(), missed=None)
        with self._transaction() as database:
            if database.execute("SELECT count(*) FROM schedules").fetchone()[0] >= MAX_SCHEDULES:
                raise Full(f"There are {MAX_SCHEDULES} schedules already. Delete one.")
            row = (schedule.id, json.dumps(content), schedule.handled)
            database.execute("INSERT INTO schedules VALUES (?, ?, ?, NULL)", row)
            _keep(database, schedule.id, submission)
        return schedule

    def schedules(self) -> list[StoredSchedule]:
        """Gives all schedules, the oldest first."""
        with self._transaction() as database:
            rows = database.execute("SELECT * FROM schedules ORDER BY rowid").fetchall()
        return [StoredSchedule.model_validate(dict(row) | {"content": json.loads(row["content"])}) for row in rows]

    def delete_schedule(self, id: str) -> None:
        """Deletes a schedule. Its submission stays, for its runs."""
        self._change("DELETE FROM schedules WHERE id = ?", id)

    def advance(self, schedule: StoredSchedule, handled: float, missed: float | None, deadline: float | None) -> None:
        """With a `deadline`, queues the schedule's sweep. That and `handled` change together, so it starts once."""
        with self._transaction() as database:
            moving = "UPDATE schedules SET handled = ?, missed = coalesce(?, missed) WHERE id = ?"
            if database.execute(moving, (handled, missed, schedule.id)).rowcount and deadline:
                _insert(database, "sweep", schedule.content["name"], schedule.content, schedule.id, deadline)

    def _tasks(self, clause: str, *values: object) -> list[Task]:
        with self._transaction() as database:
            rows = database.execute(f"SELECT {_ALL_BUT_CONTENT} FROM tasks {clause}", values).fetchall()
        return [Task(**row) for row in rows]

    def _submitted(self, column: str, id: str) -> str | None:
        with self._transaction() as database:
            row = database.execute(f"SELECT {column} FROM submissions WHERE id = ?", (id,)).fetchone()
        return row[0] if row else None

    def _change(self, statement: str, *values: object) -> bool:
        with self._transaction() as database:
            return database.execute(statement, values).rowcount > 0

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            yield self._database


def _insert(
    database: sqlite3.Connection,
    kind: Kind,
    name: str,
    content: Config,
    schedule: str | None = None,
    deadline: float | None = None,
) -> Task:
    task = Task(
        id=_new_id(),
        kind=kind,
        name=name,
        status="queued",
        schedule=schedule,
        created_at=time.time(),
        deadline=deadline,
    )
    row = task.model_dump() | {"content": json.dumps(content)}
    columns = ", ".join(row)
    placeholders = ", ".join(f":{column}" for column in row)
    database.execute(f"INSERT INTO tasks ({columns}) VALUES ({placeholders})", row)
    return task


def _keep(database: sqlite3.Connection, id: str, submission: Submission | None) -> None:
    if submission:
        row = submission.model_dump() | {"id": id}
        database.execute("INSERT INTO submissions VALUES (:id, :description, :note, :text)", row)


def _new_id() -> str:
    return secrets.token_hex(6)
