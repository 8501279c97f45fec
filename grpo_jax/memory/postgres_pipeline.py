"""Sends statements to PostgreSQL in one round trip, straight through libpq.

For a short statement, psycopg's cursors and pipelines take more CPU time than the server does.
"""

import collections
import functools
import select
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import abc, errors, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

_MAX_PREPARED, _MAX_SEEN = 256, 1024
_FAILED, _SYNC = pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_SYNC

_Key = tuple[bytes, tuple[int, ...]]  # A statement, and the types of its values.


class Connection(psycopg.Connection[Any]):
    """Adds `exchange` to a connection, on which psycopg itself must prepare no statements."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._names: dict[_Key, bytes] = {}
        self._uses = collections.Counter[int]()

    @functools.cached_property
    def _transformer(self) -> abc.Transformer:
        return Transformer(self)

    def exchange(self, statements: Sequence[tuple[bytes, Sequence[Any]]]) -> list[list[Any]]:
        """Runs statements with their values, and returns the rows of each.

        Outside BEGIN they are one transaction. A statement is prepared at its second use.
        """
        transformer, sent = self._transformer, []
        for sql, values in statements:
            dumped = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
            sent.append(((sql, transformer.types or ()), dumped, transformer.formats))
        try:
            preparing = self._send(sent)
            results = self._receive()
        except BaseException:
            self.pgconn.finish()  # What the server has been told, and will answer, is unknown.
            raise
        found = []
        for prepared, result in zip(preparing, results, strict=False):
            if result.status == _FAILED:
                raise _error(result)
            if prepared:
                self._names[prepared] = _name(len(self._names))
            else:
                found.append(self._rows(result))
        if results[-1].status == _FAILED:  # The commit has failed.
            raise _error(results[-1])
        return found

    def _send(self, statements: Sequence[tuple[_Key, Any, Any]]) -> list[_Key | None]:
        """Queues the statements. Returns, for each result to come, the statement it prepares."""
        pgconn, new, preparing = self.pgconn, dict[_Key, bytes](), list[_Key | None]()
        pgconn.enter_pipeline_mode()
        for key, values, formats in statements:
            (sql, types), name = key, self._names.get(key) or new.get(key)
            count = len(self._names) + len(new)
            if not name and count < _MAX_PREPARED and self._is_repeated(key):
                name = new[key] = _name(count)
                pgconn.send_prepare(name, sql, types)
                preparing.append(key)
            if name:
                pgconn.send_query_prepared(name, values, formats, pq.Format.BINARY)
            else:
                pgconn.send_query_params(sql, values, types, formats, pq.Format.BINARY)
            preparing.append(None)
        pgconn.pipeline_sync()
        return preparing

    def _receive(self) -> list[PGresult]:
        """Sends what is queued, and returns all the results. A shut socket ends the wait."""
        pgconn, results, events = self.pgconn, list[PGresult](), select.poll()
        while True:
            events.register(pgconn.socket, select.POLLIN | (select.POLLOUT * pgconn.flush()))
            events.poll()
            pgconn.consume_input()
            while not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:  # It follows each statement's.
                    if pgconn.status == pq.ConnStatus.BAD:
                        raise psycopg.OperationalError("the connection is lost")
                elif result.status == _SYNC:
                    pgconn.exit_pipeline_mode()
                    return results
                else:
                    results.append(result)

    def _is_repeated(self, key: _Key) -> bool:
        if len(self._uses) > _MAX_SEEN:
            self._uses.clear()
        self._uses[hash(key)] += 1
        return self._uses[hash(key)] > 1

    def _rows(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        try:
            return self._transformer.load_rows(0, result.ntuples, tuple)
        finally:
            self._transformer.set_pgresult(None)  # Or it would keep the rows' text.


def _name(number: int) -> bytes:
    return f"grpo_jax_{number}".encode()


def _error(result: PGresult) -> psycopg.Error:
    code = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
    message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    try:
        kind = errors.lookup(code)
    except KeyError:
        kind = psycopg.OperationalError
    return kind(message.decode(errors="replace"))
