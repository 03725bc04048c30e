"""The trainer's interface to remote miners: assigns attributes to slots and consumes the mined patterns."""

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
from confluent_kafka import Message, Producer

from nextclick.roles.learner import Learner
from nextclick.runtimes.kafka.cluster.registry import (
    SLOTS,
    ClusterRegistry,
    MiningSlot,
    MiningSlots,
    build_announcement,
)
from nextclick.runtimes.kafka.learner.active_miner import create_attribute_learner, publish_patterns
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointManager, CheckpointPosition
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.storage.snapshot import PatternSnapshot
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.chunks import NamedValueAssembler
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.kafka.topics import MINING_SLOTS

MAX_ALERTS = 200


class RemoteMining:
    def __init__(
        self, cluster: Cluster, registry: ClusterRegistry, learner: Learner, lock: AbstractContextManager[Any]
    ) -> None:
        self.is_enabled = False
        self.slots: dict[int, MiningSlot] = {}
        self.alerts: deque[Alert] = deque(maxlen=MAX_ALERTS)  # for the dashboard
        self._cluster, self._registry, self._learner, self._lock = cluster, registry, learner, lock
        self._snapshot, self._values = PatternSnapshot(learner.settings.min_support), NamedValueAssembler()
        self._exit_stack = ExitStack()
        if registry.slots is not None:
            self.start()

    def export_attributes(self, position: CheckpointPosition, published: int, producer: Producer) -> None:
        """Write an initial checkpoint for each attribute's miner. Call `start` after the transaction commits."""
        trainer, slots = self._learner, {}
        for number, attribute in enumerate(self._prioritize_attributes(trainer.mining.miner.attributes)):
            slots[number] = MiningSlot(attribute, position.offset, published)
            slot_position = CheckpointPosition(
                topic_id=position.topic_id, offset=position.offset, attribute=attribute
            )
            with (
                tempfile.TemporaryDirectory() as temporary_directory,
                closing(PatternStore(Path(temporary_directory))) as store,
            ):
                with self._lock:
                    trainer.commit_state(store, full_snapshot=True)
                store.write_blobs({"schedule": None})  # only the trainer defers sessions
                learner = create_attribute_learner(trainer.settings, trainer.mining.catalog, store, attribute)
                learner.commit_state(store, slot_position.to_blobs())
                CheckpointManager(self._cluster, self._registry, 1 + number, attribute).upload_checkpoint(
                    producer, store, slot_position
                )
                publish_patterns(producer, self._cluster, learner, attribute)
        producer.produce(*build_announcement(self._cluster, SLOTS, MiningSlots(by_number=slots)))

    def start(self) -> None:
        cluster, enter = self._cluster, self._exit_stack.enter_context
        self.is_enabled, self.slots = True, dict(self._registry.slots or {})
        self._patterns = enter(TopicReader(cluster, cluster.topics.patterns))
        self._alerts = enter(TopicReader(cluster, cluster.topics.drift))
        self._apply_pattern_messages(list(self._patterns.read_to_end()))
        with self._lock:
            self._learner.mining.restrict_attributes([])
            self._learner.training.patterns = self._snapshot

    def poll_updates(self, offset: int) -> Iterator[OutputMessage]:
        """Consume patterns and alerts, and yield slot changes.

        Call before each batch: newly selected attributes are mined from its start `offset`.
        """
        if not self.is_enabled:
            return
        self._apply_pattern_messages(self._patterns.poll_messages())
        for message in self._alerts.poll_messages():
            alert = msgspec.json.decode(message.value() or b"", type=Alert)
            with self._lock:
                # Drop the examples: only the attribute's miner receives session deletions in time.
                self.alerts.append(msgspec.structs.replace(alert, examples=[]))
        selected, assigned = (
            self._learner.mining.catalog.attributes,
            {slot.attribute for slot in self.slots.values()},
        )
        unused = [number for number in range(MINING_SLOTS) if number not in self.slots]
        unused += [number for number, slot in self.slots.items() if slot.attribute not in selected]
        new = (MiningSlot(attribute, offset, offset) for attribute in selected if attribute not in assigned)
        if added := dict(zip(unused, new, strict=False)):
            self.slots = self.slots | added
            yield build_announcement(self._cluster, SLOTS, MiningSlots(by_number=self.slots))

    def close(self) -> None:
        self._exit_stack.close()

    def _prioritize_attributes(self, attributes: list[str]) -> list[str]:
        return sorted(attributes, key=lambda name: name not in self._learner.mining.catalog.attributes)[
            :MINING_SLOTS
        ]

    def _apply_pattern_messages(self, messages: list[Message]) -> None:
        for _, dump in filter(None, map(self._values.add_message, messages)):
            self._snapshot.merge_bytes(dump or b"")
