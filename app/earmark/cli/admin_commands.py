"""Commands for API keys, key rotation and backups. Imports are deferred to keep `--help` fast."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated
from uuid import UUID

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.options import DEFAULT_URL, Json, Key, Url

commands = typer.Typer(rich_markup_mode=None)
keys = typer.Typer(no_args_is_help=True, help="Manage the API keys of a running service.", rich_markup_mode=None)
commands.add_typer(keys, name="keys")


class Scope(StrEnum):
    IDENTIFY = "identify"
    ENROL = "enrol"
    ADMIN = "admin"
    METRICS = "metrics"
    ANALYST = "analyst"


@keys.command(name="create")
def create_key(
    name: Annotated[str, Argument(help="A label for the key.")],
    scopes: Annotated[list[Scope], Option("--scope", help="A scope to grant. Repeatable.")],
    groups: Annotated[list[str] | None, Option("--group", "-g", help="Limit the key to a group. Repeatable.")] = None,
    scores: Annotated[bool, Option("--scores", help="Include candidates and scores in its results.")] = False,
    calls_per_minute: Annotated[int | None, Option(min=0, help="The rate limit; 0 for none.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Create an API key and print it once."""
    from earmark.cli.output import print_json, print_warning

    permissions: dict[str, object] = {"name": name, "scopes": scopes, "groups": groups or None, "scores": scores}
    if calls_per_minute is not None:
        permissions["calls_per_minute"] = calls_per_minute or None
    with open_client(url, key) as client:
        created_key = client.create_key(permissions)
    if as_json:
        print_json(created_key)
    else:
        print(created_key["key"])
        print_warning(f"This key is not shown again. Its id is {created_key['id']}.")


@keys.command("list")
def list_keys(url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False) -> None:
    """List the API keys and their permissions."""
    from earmark.cli.output import print_json, print_status

    with open_client(url, key) as client:
        api_keys = client.keys()
    if as_json:
        print_json(api_keys)
        return
    for api_key in api_keys:
        permissions = [*api_key["scopes"], *["scores"] * api_key["scores"]]
        rate_limit = f"{api_key['calls_per_minute']} calls a minute" if api_key["calls_per_minute"] else "no rate limit"
        description = f"{', '.join(permissions)} in {', '.join(api_key['groups'] or ['all groups'])}; {rate_limit}"
        print_status(f"{api_key['id']}  {api_key['name']}: {'revoked' if api_key['revoked_at'] else description}")


@keys.command(name="revoke")
def revoke_key(key_id: Annotated[UUID, Argument(metavar="ID")], url: Url = DEFAULT_URL, key: Key = None) -> None:
    """Revoke an API key."""
    with open_client(url, key) as client:
        client.revoke_key(str(key_id))
    print("The key is revoked.")


@commands.command()
def rotate_key() -> None:
    """Rotate the encryption key while the service runs."""
    from earmark.cli import maintenance

    maintenance.rotate_key()


@commands.command(name="export")
def export_backup(
    file: Annotated[Path, Argument(dir_okay=False, allow_dash=True, help="A new file, or - for stdout.")],
) -> None:
    """Write an encrypted backup of the deployment."""
    from earmark.cli import maintenance

    maintenance.write_backup(file)


@commands.command("import")
def import_backup(
    file: Annotated[typer.FileBinaryRead, Argument(help="A file from `earmark export`, or - for stdin.")],
    key_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The backup's key file, if the local key differs.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Erase the existing groups.")] = False,
    restore_erased: Annotated[
        bool, Option("--restore-erased", help="Also import what was erased after the backup, except opt-outs.")
    ] = False,
) -> None:
    """Restore a backup, to SQLite or Postgres."""
    from earmark.cli import maintenance

    maintenance.restore_backup(file, key_file, replace=replace, restore_erased=restore_erased)
