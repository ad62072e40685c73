"""The built-in residual schemes of `base/catalogue.py`, and the schemes, sublayers and optimizers of plugins, by name.

What a plugin file registers or patches is kept with that file. So a name means for each run what that run's own plugins
make of it, and no other plugin reaches the run.
"""

import contextvars
import hashlib
import importlib.util
import pkgutil
import sys
import sysconfig
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.paths import file_hash
from attnres_jax.residuals import patches
from attnres_jax.residuals.faults import cause, last_place
from attnres_jax.residuals.scheme import Scheme

type Schemes = dict[str, type[Scheme]]
type Kind = Literal["scheme", "sublayer", "optimizer"]
type Registered = dict[tuple[Kind, str], Any]

BUILT_IN: Schemes = {
    name: pkgutil.resolve_name(f"attnres_jax.residuals.{entry.home}") for name, entry in BUILT_IN_SCHEMES.items()
}
_OUR_PACKAGES = ("attnres_jax", "sweeps", "analysis", "experiments")


class LoadedPlugin(NamedTuple):
    """A plugin file, as it last ran in this process."""

    sha256: str
    registered: Registered
    patches: list[patches.Patch]

    helpers: dict[Path, str | None]
    """The hash of each module that it imported, other than ours, Python's and installed ones."""

    @property
    def schemes(self) -> Schemes:
        return {name: scheme for (kind, name), scheme in self.registered.items() if kind == "scheme"}


# What the program itself registered, outside any plugin file.
_of_program: Registered = {}
_plugins: dict[Path, LoadedPlugin] = {}  # By resolved path.
_helper_modules: set[str] = set()
_of_loading_plugin: contextvars.ContextVar[Registered | None] = contextvars.ContextVar("loading", default=None)


def register_scheme(name: str, scheme: type[Scheme]) -> None:
    """Makes a scheme of your own available to studies and to `ResidualStack`, in this process.

    Args:
        name: What a study calls it, as a variant or as `residual.scheme`. Registering a name again replaces its scheme.
        scheme: A subclass of `Scheme`, and not an instance.

    Raises:
        UserError: The name is that of a built-in scheme, or `scheme` is not such a class.

    Examples:
        >>> from attnres_jax import PreNorm, register_scheme
        >>> class Halved(PreNorm):
        ...     def write(self, index, carry, output, memo):
        ...         return carry + output / 2
        >>> register_scheme("halved", Halved)
    """
    if not (isinstance(scheme, type) and issubclass(scheme, Scheme)):
        raise UserError(f"The scheme '{name}' must be a subclass of attnres_jax.Scheme.")
    register("scheme", name, scheme, BUILT_IN)


def register(kind: Kind, name: str, thing: Any, built_in: Collection[str]) -> None:
    """Keeps a scheme, a sublayer or an optimizer with the plugin that is loading, or else with the program."""
    of_plugin = _of_loading_plugin.get()
    # A stored run's plugin may be older than a built-in scheme's name, so for those `check_names` decides.
    if name in built_in and (of_plugin is None or kind != "scheme"):
        raise UserError(f"'{name}' is a built-in {kind}. Register yours under another name.")
    if kind == "sublayer" and not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"A sublayer's name must be letters, digits and '_', as it is part of keys; got {name!r}.")
    (_of_program if of_plugin is None else of_plugin)[kind, name] = thing


def find(name: object, plugins: Iterable[str | Path] | None = None) -> type[Scheme]:
    """Returns the scheme of that name, or raises a `UserError` that suggests a known one."""
    return look_up("scheme", name, plugins or (), BUILT_IN)


def look_up(kind: Kind, name: object, plugins: Iterable[str | Path], built_in: Mapping[str, Any]) -> Any:
    """Returns what a name stands for, or raises a `UserError` that suggests a known one.

    Args:
        kind: What it must be.
        name: Its name.
        plugins: The plugin files of the run, which are loaded if need be.
        built_in: What the library's own names stand for.
    """
    known = dict(built_in)
    for registered in (_of_program, *(loaded(plugin).registered for plugin in plugins)):
        known |= {its_name: thing for (its_kind, its_name), thing in registered.items() if its_kind == kind}
    if isinstance(name, str) and name in known:
        return known[name]
    for path, other in _plugins.items():
        if isinstance(name, str) and (kind, name) in other.registered:
            raise UserError(f"the {kind} '{name}' is from {path}, which this run does not list under `plugins`.")
    raise UserError(f"unknown {'residual scheme' if kind == 'scheme' else kind} {name!r}. {suggest(name, known)}")


def activate(plugins: Iterable[str]) -> None:
    """Puts the patches of these plugins in force, and those of no other."""
    patches.put_in_force([patch for plugin in plugins for patch in loaded(plugin).patches])


def check_names(plugin: str | Path) -> None:
    """Refuses a plugin that registers a built-in name. Only a stored run may keep such a one."""
    for name in loaded(plugin).schemes.keys() & BUILT_IN.keys():
        raise UserError(f"plugins: '{name}' is a built-in scheme. Register that of {plugin} under another name.")


def check_plugins(used: Sequence[tuple[Kind, str]], plugins: Sequence[str]) -> None:
    """Refuses a new run that would get a patch meant for another, or miss one meant for it.

    Args:
        used: What the run uses that is not built in.
        plugins: Its plugin files.
    """
    is_built_in = not used
    patched: set[str] = set()
    for path in plugins:
        check_names(path)
        plugin = loaded(path)
        if not plugin.patches or (is_built_in and plugin.registered):
            continue
        finding = f"plugins: {path} changes {plugin.patches[0].name}"
        if is_built_in:
            raise UserError(
                f"{finding} but registers no scheme, and a built-in scheme runs no plugin. Register a scheme in it, "
                "such as PreNorm under a name of your own."
            )
        if plugin.registered and plugin.registered.keys().isdisjoint(used):
            raise UserError(f"{finding}, which would reach '{used[0][1]}' too. List it under its own variant only.")
        names = {patch.name for patch in plugin.patches}
        if names & patched:
            raise UserError(f"plugins: two of them change {min(names & patched)}. Join them in one file.")
        patched |= names


def loaded(plugin: str | Path) -> LoadedPlugin:
    """Returns a plugin as it last ran. A run thus keeps the code that its settings were checked with."""
    return _plugins.get(Path(plugin).resolve()) or load_plugin(Path(plugin))


def load_plugin(path: Path) -> LoadedPlugin:
    """Runs a user's Python file. It runs again only once it or one of its helpers has changed."""
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"plugins: {path} is not a Python file.")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"plugins: {path} cannot be read: {error.strerror}.") from None
    last = _plugins.get(path.resolve())
    if last is None or last.sha256 != hashlib.sha256(source).hexdigest() or last.helpers != _hashes(last.helpers):
        _plugins[path.resolve()] = _run(path, source)
    return _plugins[path.resolve()]


def _run(path: Path, source: bytes) -> LoadedPlugin:
    """Compiles the source itself. Python's loader would prefer cached bytecode, which no hash of the file covers."""
    sha256 = hashlib.sha256(source).hexdigest()
    spec = importlib.util.spec_from_file_location(f"attnres_plugin_{path.stem}_{sha256[:8]}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module

    # Each plugin imports its helpers afresh, so that it gets their present code and all that they register or patch.
    while _helper_modules:
        sys.modules.pop(_helper_modules.pop(), None)
    registered: Registered = {}
    with patches.recording() as patched:
        earlier_modules = set(sys.modules)
        token = _of_loading_plugin.set(registered)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:  # A script that parses its arguments exits, and would take us with it.
            place = last_place(error, {str(path)})
            raise UserError(f"plugins: {path} failed to load{place}: {cause(error)}") from error
        finally:
            _of_loading_plugin.reset(token)
            helpers = {name: file for name in sys.modules.keys() - earlier_modules if (file := _users_file(name))}
            _helper_modules.update(helpers)
    return LoadedPlugin(sha256, registered, patched, _hashes(helpers.values()))


def _users_file(module_name: str) -> Path | None:
    """Returns a module's source, unless it is ours, Python's or an installed package's."""
    file = Path(getattr(sys.modules[module_name], "__file__", None) or "")
    is_ours = module_name.partition(".")[0] in _OUR_PACKAGES
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib"))
    return None if file.suffix != ".py" or is_ours or is_installed or is_pythons else file.absolute()


def _hashes(files: Iterable[Path]) -> dict[Path, str | None]:
    return {file: file_hash(file) for file in files}
