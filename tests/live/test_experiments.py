"""Tests of model plugins and experiments on Kafka."""

from collections import Counter

from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.state.directory import StateDirectory
from nextclick_streams.events import Click
from nextclick_streams.sessions.sessionizer import Sessionizer
from tests.app.cli.test_plugin_models import PLAIN
from tests.live.deployment import client, wait_until
from tests.live.faults import index_result_counts

NOW = 1_700_000_000_000
HOUR, DAY = 3_600_000, 86_400_000
VARIANTS = {"variants.a.share": 0.5, "variants.b.share": 0.5}


def test_plugin_is_served_from_file_and_not_imported_from_topic(deployment):
    file, marker_file = deployment.directory / "my_model.py", deployment.directory / "imported"
    file.write_text(f"{PLAIN}\nopen({str(marker_file)!r}, 'w').close()\n")
    system = deployment.start_system(f"--set=model.name={file}:Followers").wait_until_ready()
    deployment.send_clicks(
        Click(item, NOW + number * HOUR + step, f"v{number}")
        for number in range(60)
        for step, item in enumerate(["tent", "stove", "pan"])
    )

    def get_top_recommendation():
        answer = client.get(f"{system.url}/recommendations", params={"items": "stove"}).json()
        return [
            (answer["model"].partition("@")[0], item["item_id"], item["reason"])
            for item in answer["items"][:1]
        ]

    wait_until(
        lambda: get_top_recommendation() == [("my_model:Followers", "pan", "scored by the shop's own model")]
    )
    marker_file.unlink()
    unnamed = deployment.start_system("--role=worker", environment={"PYTHONPATH": str(deployment.directory)})
    assert unnamed.popen.wait(120) == 2 and "my_model:Followers" in unnamed.log
    assert not marker_file.exists()


def test_experiment_counts_are_exact_across_workers_and_restarts(create_deployment):
    deployment = create_deployment(
        {"variants.a.share": 0.5, "variants.b.share": 0.5, "variants.b.model": "repeat"}
    )
    workers, learner = (
        [deployment.start_worker(), deployment.start_worker()],
        deployment.start_learner().wait_until_ready(),
    )
    deployment.send_clicks(Click("x", NOW + number, f"v{number}") for number in range(40))
    answers = deployment.read_recommendations(40)
    for worker in workers:
        worker.wait_until_ready()
        for answer in answers[::4]:
            assert (
                worker.get_json("/recommendations", visitor_id=answer["visitor_id"])["variant"]
                == answer["variant"]
            )

    def make_events(kind, chosen):
        return [
            Click(
                "y",
                NOW + 1000,
                answer["visitor_id"],
                event_id=f"{kind} {answer['id']}",
                type=kind,
                recommendation_id=None if kind == "purchase" else answer["id"],
            )
            for answer in chosen
        ]

    deployment.send_clicks(
        make_events("impression", answers)
        + make_events("view", answers[:20])
        + make_events("purchase", answers[15:20])
    )
    deployment.read_recommendations(65)
    workers[0].stop()
    learner.stop()
    deployment.send_clicks(make_events("impression", answers) + make_events("purchase", answers[15:25]))
    deployment.read_recommendations(70)
    learner = deployment.start_learner().wait_until_ready()
    wait_until(
        lambda: (
            sum(line["purchases"] for line in learner.get_json("/dashboard/overview")["results"]["variants"])
            >= 10
        )
    )
    learner.stop()

    with StateDirectory(deployment.directory / "state") as directory:
        lines = directory.load_results().build_report()["variants"]
    recounts = {"visitors": answers, "shown": answers, "clicked": answers[:20], "purchases": answers[15:25]}
    for key, counted in (recounts | {"attributed_purchases": answers[15:20]}).items():
        found = Counter({line["variant"]: line[key] for line in lines})
        assert found == Counter(answer["variant"] for answer in counted), key


def get_results(learner):
    return learner.wait_until_ready().get_json("/dashboard/overview")["results"]


def test_results_equal_replay_across_saves_and_weeks(create_deployment):
    deployment = create_deployment(VARIANTS | {"retention": "30d", "variants.b.rules.blocked": '["z"]'})
    # Each day, 10 visitors click through, and buy two hours later.
    starts = {f"v{n}": NOW + n // 10 * DAY + n for n in range(200)}
    views = [Click("x", start, name) for name, start in starts.items()]
    response_ids = {each.click.visitor_id: each.id for each in Sessionizer().add_clicks(views)[0]}
    clicks = [
        *views,
        *(
            Click("y", start + 1000, name, recommendation_id=response_ids[name])
            for name, start in starts.items()
        ),
        *(Click("y", start + 2 * HOUR, name, type="purchase", revenue=3.0) for name, start in starts.items()),
    ]
    clicks.sort(key=lambda click: click.timestamp)
    clicks.insert(305, Click("x", NOW - 60 * DAY, "misdated"))
    replay = EmbeddedRuntime(deployment.settings)
    list(replay.process_stream([clicks]))
    expected = index_result_counts(replay.learner.results.build_report())
    totals = [sum(expected[name, key] for name in "ab") for key in ("visitors", "attributed_purchases")]
    assert totals == [201, 200]

    workers, learner = [deployment.start_worker(), deployment.start_worker()], deployment.start_learner()
    # The learner restarts between the click-throughs and the purchases of day 10.
    deployment.send_clicks(clicks[:321])
    learner.wait_until_learned(150)
    learner.stop()
    deployment.send_clicks(clicks[321:])
    learner = deployment.start_learner()
    wait_until(lambda: index_result_counts(get_results(learner)) == expected, 60)
    assert not any("unreliable" in warning for warning in get_results(learner)["warnings"])
    wait_until(lambda: (learner.node.dashboard.learner.learner.watermark or 0) >= NOW + 19 * DAY)
    assert all(worker.status.failure is None for worker in workers)


def test_new_experiment_counts_only_visitors_served_under_it(create_deployment):
    deployment = create_deployment(VARIANTS)
    worker, learner = deployment.start_worker().wait_until_ready(), deployment.start_learner()
    learner.wait_until_ready().stop()
    deployment.configure({"variants.b.share": 0.25, "variants.c.share": 0.25})
    learner = deployment.start_learner().wait_until_ready()
    deployment.send_clicks(Click("x", NOW + n, f"early{n}", type="purchase") for n in range(100))
    deployment.read_recommendations(100)
    worker.stop()
    deployment.start_worker()
    deployment.send_clicks(Click("x", NOW + 100 + n, f"late{n}", type="cart") for n in range(30))
    served = Counter(response["variant"] for response in deployment.read_recommendations(130)[100:])
    wait_until(lambda: sum(line["visitors"] for line in get_results(learner)["variants"]) >= 30)
    lines = get_results(learner)["variants"]
    assert {line["variant"]: (line["visitors"], line["purchases"]) for line in lines} == {
        name: (served[name], 0) for name in "abc"
    }
