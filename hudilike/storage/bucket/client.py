"""Sends requests to a bucket, and repeats those that fail for a passing reason.

obstore's own retries hide whether an earlier try of a put may have landed, and they miss some of
S3's passing errors. So they are turned off, and every call is repeated here.
"""

import os
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar
from weakref import WeakValueDictionary

from hudilike.compat import cached_property
from hudilike.errors import UnsupportedError
from hudilike.storage.bucket.failures import CLIENT_ERRORS, Failure
from hudilike.storage.bucket.s3 import S3Settings
from hudilike.storage.bucket.s3_direct import DirectClient
from hudilike.storage.bucket.settings import Settings, Store
from hudilike.turns import waiting

T = TypeVar("T")

_RETRIES_OF_ONE_REQUEST = 2


class _Connection:
    """obstore's clients for one bucket, with their sockets and their credentials."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = settings.connect()

    @cached_property
    def retrying_store(self) -> Store:
        return self.settings.connect(_RETRIES_OF_ONE_REQUEST)


# Open tables that reach a bucket in the same way share a connection. Otherwise a thousand of them
# would hold several thousand sockets, and each would fetch credentials of its own.
_connections = WeakValueDictionary[Hashable, _Connection]()


def _connect(settings: Settings) -> _Connection:
    # The libraries read variables of their own, such as the name of a profile.
    choices = frozenset(settings.options.items()), frozenset(os.environ.items())
    key = settings.cloud, settings.bucket, settings.retry, choices
    return _connections.get(key) or _connections.setdefault(key, _Connection(settings))


class BucketClient:
    """Sends requests to one bucket, repeats them, and reports failures as `OSError`s."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._connection = _connect(settings)
        shared = self._connection.settings
        self.direct = DirectClient(shared) if isinstance(shared, S3Settings) else None

    @property
    def store(self) -> Store:
        """obstore's client, which sends each request once."""
        _refuse_fork()
        return self._connection.store

    @property
    def retrying_store(self) -> Store:
        """A client for calls of many requests, which might never end if restarted as a whole."""
        _refuse_fork()
        return self._connection.retrying_store

    def key(self, path: str) -> str:
        return f"{self.settings.prefix}/{path.strip('/')}".strip("/")

    @waiting()
    def send(self, path: str, request: Callable[[str], T]) -> T:
        """Make a request that is safe to repeat. It is given the key of `path`."""
        for _ in self.settings.retry.attempts():
            try:
                return request(self.key(path))
            except CLIENT_ERRORS as error:
                failure = Failure.of(error)
            if not failure.is_transient:
                break
        raise self.error(path, failure)

    def error(self, path: str, failure: Failure) -> OSError:
        reason = (self.direct and self.direct.explain(failure)) or failure.reason
        endpoint = self.settings.endpoint
        path = failure.key.removeprefix(f"{self.settings.prefix}/") if failure.key else path
        place = f"{self.settings.uri}/{path}" + (f" at {endpoint}" if endpoint else "")
        return OSError(failure.errno, f"{place}: {self._connection.settings.redact(reason)}")


def _refuse_fork() -> None:
    """Refuse a forked child, which lacks obstore's threads and would wait for ever."""
    if _first_user() != os.getpid():
        raise UnsupportedError(
            "a bucket cannot be used in a fork of a process that has used one; start workers with "
            'multiprocessing.get_context("spawn")'
        )


@cache
def _first_user() -> int:
    """Return the process that sent the first request. Its forks inherit the cached answer."""
    return os.getpid()
