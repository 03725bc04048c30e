"""`nextclick drift`"""

import msgspec

from nextclick.cli import options
from nextclick_streams.errors import UserError


def run_command(state: options.RequiredState, json: options.Json = False) -> None:
    """List the drift alerts in a state folder, oldest first."""
    from nextclick.state.directory import StateDirectory
    from nextclick.terminal import print_line
    from nextclick_miner.drift.alerts import read_stored_alerts
    from nextclick_miner.drift.formatting import format_details, format_timestamp
    from nextclick_miner.storage.store import StoreError

    with StateDirectory(state) as state_directory:
        drift_blob = state_directory.open_read_only().get_blob("drift")
    try:
        alerts = read_stored_alerts(drift_blob) if drift_blob else []
    except StoreError as error:
        raise UserError(f"{state}: {error}") from None
    if json:
        for alert in alerts:
            print(msgspec.json.encode(alert).decode())
        return
    if not alerts:
        print_line("No drift so far.")
    for alert in alerts:
        print_line(f"{format_timestamp(alert.timestamp)}  {alert.summary}", "bold")
        examples = [f"Example sessions: {', '.join(alert.examples)}."] if alert.examples else []
        for line in [*format_details(alert), *examples]:
            print_line(f"    {line}")
