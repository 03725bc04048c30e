"""Erases visitors from a state directory that no server has open."""

from collections.abc import Sequence
from pathlib import Path

from nextclick.catalog.catalog import Catalog
from nextclick.roles.worker import Worker
from nextclick.state.directory import StateDirectory
from nextclick.state.journal import JournalRecord
from nextclick.versions.serving_model import ServingModel


def delete_from_directory(path: Path, visitor_ids: Sequence[str]) -> list[int]:
    """Erase `visitor_ids` and finish earlier erasures. Return each visitor's session count.

    Models contain no ids, so none is loaded, and the journal's clicks stay in the journal.
    """
    with StateDirectory(path) as directory:
        settings = directory.require_settings()
        directory.acquire_lock()
        journal, learner_store = directory.journal, directory.learner_store
        # After a crash, the journal may have sessions and logins that the checkpoint lacks.
        saved, current = (Worker(settings, Catalog(), ServingModel.from_settings(settings)) for _ in range(2))
        for worker in (saved, current):
            directory.load_worker_state(worker)
        deletions = {}
        for record in journal.iter_records(directory.checkpoint):
            current.sessionizer.add_events(record.clicks)
            if record.deletion:
                deletions[journal.position] = record.deletion
                current.apply_deletions([record.deletion])

        # 1. Record the intents, so that the next writer finishes them after a failure.
        session_counts = []
        for visitor_id in visitor_ids:
            deletion = current.find_deletion(visitor_id)
            deletions[journal.append_record(JournalRecord(deletion=deletion))] = deletion
            current.apply_deletions([deletion])
            session_counts.append(len(deletion.session_ids))
        # 2. Erase from the journal, and rewrite the checkpoint at its own journal position.
        learner = learner_store.load_learner(settings, with_model=False)
        learner.apply_reports([saved.apply_deletions(list(deletions.values()))])
        for position, deletion in deletions.items():
            journal.erase_visitor(deletion, position)
        journal.position = directory.checkpoint.journal_position
        directory.write_checkpoint(learner, saved)
        learner_store.delete_obsolete_data()
        learner_store.erase_deleted_visitors(learner)
        # 3. Erase the intents.
        for position in deletions:
            journal.replace_record(position, JournalRecord())
        journal.truncate_wal()
    return session_counts
