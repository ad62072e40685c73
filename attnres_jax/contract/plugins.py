"""The schemes of a plugin that a user names on the command line, with no study around it."""

from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.residuals import registry
from attnres_jax.residuals.scheme import Scheme


def schemes_of(plugin: Path) -> dict[str, type[Scheme]]:
    """Runs a plugin file, and returns its schemes by name.

    Raises:
        UserError: The file cannot be loaded, or it registers nothing or a built-in name.
    """
    schemes = registry.load_plugin(plugin).schemes
    registry.check_names(plugin)
    if not schemes:
        raise UserError(f'{plugin} registers no scheme. End it with register_scheme("a_name", YourScheme).')
    return schemes
