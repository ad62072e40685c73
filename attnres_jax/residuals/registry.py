"""The residual schemes by name: the built-in ones of `base/catalogue.py`, and those that plugins register.

What a plugin file registers is kept with that file. So in a process that handles several studies, a name means for
each run what that run's own plugins make of it.
"""

import contextvars
import hashlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES, RELEASED_SCHEMES
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.messages import note
from attnres_jax.residuals.faults import cause, last_place
from attnres_jax.residuals.scheme import Scheme

type Schemes = dict[str, type[Scheme]]

BUILT_IN: Schemes = {
    name: pkgutil.resolve_name(f"attnres_jax.residuals.{entry.home}") for name, entry in BUILT_IN_SCHEMES.items()
}
# What the program itself registered, outside any plugin file.
_of_program: Schemes = {}
# What each plugin file registered when it last ran, and the source that it had then, by its resolved path.
_of_plugin: dict[Path, Schemes] = {}
_source_of_plugin: dict[Path, bytes] = {}
_of_loading_plugin: contextvars.ContextVar[Schemes | None] = contextvars.ContextVar("loading", default=None)


def register_scheme(name: str, scheme: type[Scheme]) -> None:
    """Makes a scheme of your own available to studies and to `ResidualStack`, in this process.

    Args:
        name: What a study calls it, as a variant or as `residual.scheme`. Registering a name again replaces its scheme.
            A built-in scheme that is newer than the first release gives way to yours, with a note.
        scheme: A subclass of `Scheme`, and not an instance.

    Raises:
        UserError: The name is that of a scheme of the first release, or `scheme` is not such a class.
    """
    if name in RELEASED_SCHEMES:
        raise UserError(f"'{name}' is a built-in scheme. Register yours under another name.")
    if not (isinstance(scheme, type) and issubclass(scheme, Scheme)):
        raise UserError(f"The scheme '{name}' must be a subclass of attnres_jax.Scheme.")
    if name in BUILT_IN:
        note(f"Your scheme '{name}' shadows the built-in scheme of that name. To use both, rename yours.")
    of_plugin = _of_loading_plugin.get()
    schemes = _of_program if of_plugin is None else of_plugin
    schemes[name] = scheme


def find(name: object, plugins: Iterable[str | Path] | None = None) -> type[Scheme]:
    """Returns the scheme of that name, or raises a `UserError` that suggests a known one.

    Args:
        name: The scheme's name.
        plugins: The plugin files of the run, which are loaded if need be. Their schemes come first, and no other
            plugin can shadow a built-in scheme.
    """
    known: Schemes = {}
    # A plugin may register through a module that it imports, which runs only for the first plugin that imports it.
    for schemes in _of_plugin.values():
        known |= schemes
    known |= BUILT_IN | _of_program
    for plugin in plugins or ():
        # A run keeps the scheme that its settings were checked with, even if the file is edited while it trains.
        loaded = _of_plugin.get(Path(plugin).resolve())
        known |= load_plugin(Path(plugin)) if loaded is None else loaded
    if not isinstance(name, str) or name not in known:
        raise UserError(f"unknown residual scheme {name!r}. {suggest(name, known)}")
    return known[name]


def is_released(scheme: type[Scheme]) -> bool:
    """Tells whether a class is a scheme of the first release, and not a subclass of one."""
    return any(scheme is BUILT_IN[name] for name in RELEASED_SCHEMES)


def load_plugin(path: Path) -> Schemes:
    """Runs a user's Python file and returns the schemes that it registers. It runs again only once it has changed."""
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"plugins: {path} is not a Python file.")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"plugins: {path} cannot be read: {error.strerror}.") from None
    resolved = path.resolve()
    if _source_of_plugin.get(resolved) != source:
        _of_plugin[resolved] = _run(path, source)
        _source_of_plugin[resolved] = source
    return _of_plugin[resolved]


def loaded_hash(path: Path) -> str:
    """Returns the SHA-256 of a plugin as it last ran in this process. The file may have been edited since."""
    return hashlib.sha256(_source_of_plugin[path.resolve()]).hexdigest()


def _run(path: Path, source: bytes) -> Schemes:
    """Compiles the source itself. Python's loader would prefer cached bytecode, which no hash of the file covers."""
    version = hashlib.sha256(source).hexdigest()[:8]
    spec = importlib.util.spec_from_file_location(f"attnres_plugin_{path.stem}_{version}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module

    registered: Schemes = {}
    token = _of_loading_plugin.set(registered)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:  # A script that parses its arguments exits, and would take us with it.
        place = last_place(error, {str(path)})
        raise UserError(f"plugins: {path} failed to load{place}: {cause(error)}") from error
    finally:
        _of_loading_plugin.reset(token)
    return registered
