import numpy as np
import pytest

from nextclick.learning.publisher import VersionPublisher
from nextclick.learning.validation import MIN_SESSIONS, VALIDATION_SESSIONS
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import load_settings
from nextclick.versions.files import DirectoryVersionStore
from nextclick_streams.events import Session
from tests.app.sample_data import START


class PublisherHarness:
    """A learner and its publisher, trained on sessions from item n to item n + `step`."""

    def __init__(self, directory):
        self.learner = EmbeddedRuntime(load_settings(model="neighbours")).learner
        self.store, self.random, self.now = DirectoryVersionStore(directory), np.random.default_rng(0), 0
        self.learner.learn_sessions(self.make_sessions(300, 1))
        self.publisher = VersionPublisher(self.learner, self.store, 1)
        self.initial_version = self.advance_publisher()

    def make_sessions(self, count, step):
        starts = self.random.integers(50, size=count)
        return [Session("s", None, [f"i{n}", f"i{(n + step) % 50}"], START, START) for n in starts]

    def observe_and_learn(self, count, step=1):
        sessions = self.make_sessions(count, step)
        self.publisher.observe_sessions(sessions)
        self.learner.learn_sessions(sessions)

    def learn_poisoned_sessions(self):
        self.learner.learn_sessions(self.make_sessions(3000, 7))

    def advance_publisher(self, seconds=10):
        self.now += seconds
        self.publisher.run_step(self.now)
        return self.store.get_serving_version()


@pytest.fixture
def harness(tmp_path):
    return PublisherHarness(tmp_path)


def test_worse_version_is_rejected_before_serving_under_high_traffic(harness):
    harness.learn_poisoned_sessions()
    assert harness.advance_publisher() == harness.initial_version
    harness.observe_and_learn(VALIDATION_SESSIONS)
    assert harness.advance_publisher(0) == harness.initial_version and harness.publisher.rejected_count == 1


def test_version_is_not_validated_on_its_training_sessions(harness):
    harness.observe_and_learn(3000, step=7)
    harness.advance_publisher()
    candidate = harness.advance_publisher()
    assert candidate != harness.initial_version and candidate.score is None


def test_low_traffic_serves_new_versions_immediately_and_rolls_back_on_failure(harness):
    harness.learn_poisoned_sessions()
    harness.advance_publisher()
    served = {harness.advance_publisher().number}
    for _ in range(MIN_SESSIONS - 1):
        harness.observe_and_learn(1)
        served.add(harness.advance_publisher().number)
    assert len(served) == MIN_SESSIONS and harness.initial_version.number not in served
    harness.observe_and_learn(1)
    assert harness.advance_publisher() == harness.initial_version
    harness.observe_and_learn(1)
    assert harness.advance_publisher() == harness.advance_publisher() == harness.initial_version


def test_passing_version_serves_after_failed_validation(harness):
    harness.learn_poisoned_sessions()
    harness.advance_publisher()
    harness.observe_and_learn(VALIDATION_SESSIONS)
    harness.advance_publisher()
    harness.advance_publisher()
    harness.observe_and_learn(VALIDATION_SESSIONS, step=7)
    passed = harness.advance_publisher()
    assert passed.score > passed.rival_score
