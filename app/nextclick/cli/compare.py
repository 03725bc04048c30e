"""`nextclick replay` with several models or seeds."""

from collections.abc import Mapping
from pathlib import Path

from nextclick.settings import Settings


def run_replay_comparison(
    paths: list[Path],
    items: Path | None,
    config: Path | None,
    settings_by_name: Mapping[str, Settings],
    seed_count: int,
    outputs: Mapping[str, Path | None],
) -> None:
    from nextclick import terminal
    from nextclick.offline.evaluation.exports import write_reports
    from nextclick.offline.evaluation.tables import build_report_tables
    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.offline.replay.comparison import compare_replays

    with open_staged_outputs(outputs, [*paths, items, config]) as files:
        report = compare_replays(
            paths, items, settings_by_name, seed_count, files.get("--out"), terminal.print_status
        ).report()
        write_reports(report, files)
    for table in build_report_tables(report):
        terminal.print_table(table)
