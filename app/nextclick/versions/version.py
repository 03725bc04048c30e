"""The model in training, and its two stored forms. Neither contains a visitor or session id."""

from collections.abc import Callable

from nextclick.settings import Settings
from nextclick.versions import codec
from nextclick.versions.codec import CorruptVersionError as CorruptVersionError
from nextclick.versions.serving_model import ServingModel, get_tensor_prefix
from nextclick_online_model.arrays import Array, StateDict, prefix_state_dicts
from nextclick_online_model.models.base import Model


class ModelVersion(ServingModel):
    """A `ServingModel` with training state. An embedded run serves from it directly."""

    # Whether deferred updates are applied, and the CRC-32 of the checkpoint that holds the current weights.
    _is_flushed = False
    _checkpoint_checksum: int | None = None

    @classmethod
    def from_checkpoint(
        cls, data: codec.ModelBuffer, settings: Settings, serving_data: codec.ModelBuffer | None = None
    ) -> ModelVersion:
        """Load the output of `to_bytes`. If `serving_data` was made from it, use its indexes without rebuilding."""
        header, state = codec.decode_version(data)
        if not header.has_training_state:
            raise CorruptVersionError("the model file is a serving file, and has no training state")
        codec.validate_weights(state)
        if serving_data is not None:
            serving_header, serving_state = codec.decode_version(serving_data)
            if serving_header.checkpoint_checksum == codec.get_checksum(data):
                state = serving_state | state
        return cls._from_state(header, state, settings)

    @classmethod
    def from_bytes(cls, data: codec.ModelBuffer, settings: Settings) -> ModelVersion:
        return cls.from_checkpoint(data, settings)

    def prepare_update(self) -> None:
        """Must precede every change to the arrays that training threads read."""
        self.wait_for_training()
        self.mark_changed()

    def mark_changed(self) -> None:
        self._is_flushed, self._checkpoint_checksum = False, None

    def add_items(self, items: Array) -> None:
        if len(items):
            self.prepare_update()
            super().add_items(items)

    def backfill_pending_models(self) -> None:
        while self.pending_models:
            self.prepare_update()
            self.models[self.pending_models[-1]].warm_start_from(self.model, self.item_metadata)
            self.pending_models.pop()

    def flush_updates(self) -> None:
        for model in self.models.values():
            model.flush_updates(self.item_metadata)
        self._is_flushed = True

    def to_bytes(self) -> bytes:
        """Return a checkpoint. This affects no later recommendation, so a replay is independent of its saves."""
        self.backfill_pending_models()
        data = codec.encode_version(
            self._build_header(), self._get_state(lambda model: model.get_state_dict())
        )
        self._checkpoint_checksum = codec.get_checksum(data)
        return data

    def to_serving_bytes(self) -> bytes:
        """Return the file of a `ServingModel`. Raise `CorruptVersionError` if a weight is not finite.

        This affects no later recommendation either, so unless `flush_updates` preceded it, it flushes a copy.
        """
        source = self
        if not self._is_flushed or self.pending_models:
            source = ModelVersion(self.model.settings, 0, self.number, self.models)
            source._load_state(*codec.decode_version(self.to_bytes()))
        header, metadata = self._build_header(), source.item_metadata
        header.has_training_state, header.checkpoint_checksum = False, self._checkpoint_checksum
        state = source._get_state(lambda model: model.get_serving_state(metadata))
        del state["vocabulary.last_seen"]
        codec.validate_weights(state)
        return codec.encode_version(header, state)

    def _build_header(self) -> codec.ModelFileHeader:
        return codec.ModelFileHeader(
            number=self.number,
            model=self.model.settings,
            names={"attributes": self.vocabulary.attributes.names},
            other_models=list(self.models)[1:],
        )

    def _get_state(self, get_model_state: Callable[[Model], StateDict]) -> StateDict:
        models = {
            get_tensor_prefix(index): get_model_state(model)
            for index, model in enumerate(self.models.values())
        }
        return prefix_state_dicts(
            **models, vocabulary=self.vocabulary.get_state_dict(), patterns=self.pattern_memory.state
        )
