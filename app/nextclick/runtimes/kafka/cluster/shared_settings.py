"""System-wide settings. The active learner's settings are authoritative, and other processes must match them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from nextclick.runtimes.kafka.cluster.legacy_checkpoint import read_zipped_settings
from nextclick.runtimes.kafka.cluster.producer import open_sender
from nextclick.runtimes.kafka.cluster.registry import (
    SETTINGS,
    ClusterRegistry,
    SystemSettings,
    build_announcement,
)
from nextclick.settings import Settings, convert_validated
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster

# Process-specific or secret settings.
_PROCESS_KEYS = ("http", "kafka", "storefront", "webhook")
# A worker inherits these from the system unless it sets them.
_LEARNING_KEYS = (
    "model",
    "retention",
    "window",
    "min_support",
    "seed",
    "overlap",
    "drift",
    "patterns",
    "learning",
)


def build_system_settings(settings: Settings, by_learner: bool) -> SystemSettings:
    values = {name: value for name, value in settings.to_public_dict().items() if name not in _PROCESS_KEYS}
    del values["model"]["device"]
    values["from_file"] = settings.from_file
    return SystemSettings(values=msgspec.json.decode(msgspec.json.encode(values)), by_learner=by_learner)


def read_stored_settings(
    cluster: Cluster, directory_settings: Settings | None, only_learning: bool
) -> Settings | None:
    """Return the base settings that the config file and options override, or None if Kafka provides none."""
    system = None
    if cluster.list_partitions(cluster.topics.members):
        with ClusterRegistry(cluster) as registry:
            system = registry.settings
    if system is None or not system.by_learner:
        return None if directory_settings or only_learning else read_zipped_settings(cluster)
    names = _LEARNING_KEYS if only_learning else system.values.keys() - {"input"}
    values = {name: value for name, value in system.values.items() if name in names}
    return convert_validated(values, Settings, "The settings in Kafka")


def describe_differences(system: SystemSettings, settings: Settings) -> list[str]:
    # Convert through Settings, so that keys missing in an earlier release get their defaults.
    system_values = dict(
        _flatten_table(
            build_system_settings(
                convert_validated(system.values, Settings, "The settings in Kafka"), False
            ).values
        )
    )
    local_values = dict(_flatten_table(build_system_settings(settings, False).values))
    return [
        f"{key} is {_format_value(local_values.get(key))} here and {_format_value(system_values.get(key))} there"
        for key in sorted((local_values.keys() | system_values.keys()) - {"from_file"})
        if local_values.get(key) != system_values.get(key)
    ]


def join_system(cluster: Cluster, registry: ClusterRegistry, settings: Settings, role: str) -> None:
    """Raise `UserError` if `settings` differ from the system's.

    Until a learner has run, the first worker's settings apply while any worker is running.
    """
    system = registry.settings
    if system is None or not (system.by_learner or cluster.count_members("workers")):
        if role == "worker":
            with open_sender(cluster) as sender:
                sender.send_message(
                    *build_announcement(cluster, SETTINGS, build_system_settings(settings, by_learner=False))
                )
    elif mismatches := describe_differences(system, settings):
        raise UserError(
            f"This {role} does not join: its settings differ from those of the system under the prefix "
            f"{settings.kafka.prefix!r}. {'; '.join(mismatches[:10])}. Give it the same --config and options. "
            "To change the system's settings, restart the learner with the new ones first."
        )


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _format_value(value: Any) -> str:
    return "not set" if value is None else msgspec.json.encode(value).decode()[:100]
