"""Telling a user why Cloud Storage refuses them, and what to do about it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from attnres_jax.base.errors import UserError

_SIGN_IN = (
    "Run `gcloud auth application-default login`; `gcloud auth login` is not enough. On a VM or in a pod, the service "
    "account needs the role roles/storage.objectAdmin on the bucket, and a VM also the scope cloud-platform."
)
_UNAUTHORIZED = 401


def check_access(path: Any) -> None:
    """Refuses a `gs://` path whose bucket is not there or may not be read. A bucket is asked once in a process.

    Without this, gcsfs would go on anonymously, and could take a refusal for a file that does not exist.
    """
    try:
        with naming_refusals(path):
            _list_one(path.fs, path.path.partition("/")[0])
    except FileNotFoundError:
        raise UserError(f"The bucket of {path} does not exist. Check its name, or create it first.") from None


@contextlib.contextmanager
def naming_refusals(what: object = "the bucket") -> Iterator[None]:
    """Raises a `UserError` in place of the errors by which gcsfs passes on a 401 or a 403."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith("gcsfs") and getattr(error, "code", None) == _UNAUTHORIZED:
            raise UserError(f"There are no valid credentials for {what}. {_SIGN_IN}") from None
        if type(error) is OSError and str(error).startswith("Forbidden: "):
            reason = str(error).partition("\n")[2].strip()
            raise UserError(f"These credentials may not use {what} ({reason}). {_SIGN_IN}") from None
        raise


@functools.cache
def _list_one(client: Any, bucket: str) -> None:
    client.call("GET", "b/{}/o", bucket, maxResults=1)
