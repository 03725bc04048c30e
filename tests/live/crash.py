"""Runs `nextclick` with SIGKILL injected at one commit step: `python crash.py STEP ARGUMENTS...`."""

import os
import signal
import sys

from nextclick.cli import main
from nextclick.runtimes.kafka.learner import active_learner, checkpoints
from nextclick.state.directory import StateDirectory
from nextclick.versions.files import DirectoryVersionStore
from nextclick_streams.kafka import lease

step = sys.argv[1]


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class CrashingProducer:
    """Kills the process in the first transaction that writes to a topic ending in `suffix`."""

    def __init__(self, producer, suffix):
        self.producer, self.suffix, self.armed = producer, suffix, False

    def __getattr__(self, name):
        return getattr(self.producer, name)

    def crash_if_at_step(self, *steps):
        if self.armed and step in steps:
            self.producer.flush()
            kill_process()

    def produce(self, topic, *arguments, **keywords):
        self.armed |= topic.endswith(self.suffix)
        self.crash_if_at_step("state written")
        self.producer.produce(topic, *arguments, **keywords)

    def send_offsets_to_transaction(self, *arguments):
        self.crash_if_at_step("alert written")
        self.producer.send_offsets_to_transaction(*arguments)
        self.crash_if_at_step("offsets sent")

    def commit_transaction(self, *arguments):
        self.crash_if_at_step("before commit")
        self.producer.commit_transaction(*arguments)
        self.crash_if_at_step("committed", "alert committed")


def inject_crash_after(owner, name, predicate):
    original = getattr(owner, name)

    def call_and_crash(*arguments):
        result = original(*arguments)
        if predicate(*arguments):
            kill_process()
        return result

    setattr(owner, name, call_and_crash)


alerted = []
inject_crash_after(
    active_learner.ActiveLearner,
    "_learn_batch",
    lambda learner, _: alerted.extend(learner.learner.mining.drift.alerts),
)
inject_crash_after(
    DirectoryVersionStore, "write_model_file", lambda *_: alerted and step == "model file written"
)
inject_crash_after(StateDirectory, "save_learner", lambda *_: alerted and step == "saved")
inject_crash_after(
    checkpoints.CheckpointManager,
    "upload_checkpoint",
    lambda _self, producer, *_: alerted and step == "checkpoint written" and not producer.flush(),
)
create_producer, suffix = (
    lease.create_fenced_producer,
    ".drift" if "--role=learner" in sys.argv else ".recommendations",
)
lease.create_fenced_producer = lambda *arguments: CrashingProducer(create_producer(*arguments), suffix)
main(sys.argv[2:])
