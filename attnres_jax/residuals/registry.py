"""The residual schemes by name: the built-in ones of `base/catalogue.py`, and those that plugins register."""

import functools
import importlib.util
import pkgutil
import sys
from pathlib import Path

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.residuals.scheme import Scheme

BUILT_IN: dict[str, type[Scheme]] = {
    name: pkgutil.resolve_name(f"attnres_jax.residuals.{entry.home}") for name, entry in BUILT_IN_SCHEMES.items()
}
_schemes = dict(BUILT_IN)


def register_scheme(name: str, scheme: type[Scheme]) -> None:
    """Makes a scheme of your own available to studies and to `ResidualStack`, in this process.

    Args:
        name: What a study calls it, as a variant or as `residual.scheme`. Registering a name again replaces its scheme.
        scheme: A subclass of `Scheme`, and not an instance.

    Raises:
        UserError: The name is that of a built-in scheme, or `scheme` is not such a class.
    """
    if name in BUILT_IN:
        raise UserError(f"'{name}' is a built-in scheme. Register yours under another name.")
    if not (isinstance(scheme, type) and issubclass(scheme, Scheme)):
        raise UserError(f"The scheme '{name}' must be a subclass of attnres_jax.Scheme.")
    _schemes[name] = scheme


def find(name: object) -> type[Scheme]:
    """Returns the scheme of that name, or raises a `UserError` that suggests a known one."""
    if not isinstance(name, str) or name not in _schemes:
        raise UserError(f"unknown residual scheme {name!r}. {suggest(name, _schemes)}")
    return _schemes[name]


@functools.cache
def load_plugin(path: Path) -> None:
    """Runs a user's Python file, which registers its schemes. Each file runs once in a process."""
    spec = importlib.util.spec_from_file_location(f"attnres_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"plugins: {path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"plugins: {path} failed to load: {type(error).__name__}: {error}") from error
