"""Reads schema 1's checkpoint, a zip archive of the state directory. The next active learner replaces it."""

import tempfile
import zipfile
from pathlib import Path

from nextclick.runtimes.kafka.cluster.versions import KafkaVersionStore, ZippedCheckpoint
from nextclick.settings import Settings
from nextclick.state.settings_file import read_settings
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.blobs import CorruptBlobError, get_blob
from nextclick_streams.kafka.cluster import Cluster


def extract_checkpoint(cluster: Cluster, checkpoint: ZippedCheckpoint, output_directory: Path) -> None:
    with tempfile.TemporaryFile() as archive_file:
        try:
            get_blob(cluster, checkpoint.blob, archive_file)
        except CorruptBlobError as error:
            raise UserError(
                f"The checkpoint in {cluster.topics.blobs} is damaged: {error}. Start the learner on the "
                "last one's state folder, or on a backup of it that is newer than the checkpoint."
            ) from None
        with zipfile.ZipFile(archive_file) as archive:
            archive.extractall(output_directory)


def read_zipped_settings(cluster: Cluster) -> Settings | None:
    if not cluster.list_partitions(cluster.topics.versions):
        return None
    with KafkaVersionStore(cluster) as versions, tempfile.TemporaryDirectory() as temporary_directory:
        versions.catch_up()
        if versions.zipped_checkpoint:
            extract_checkpoint(cluster, versions.zipped_checkpoint, Path(temporary_directory))
        return read_settings(Path(temporary_directory))
