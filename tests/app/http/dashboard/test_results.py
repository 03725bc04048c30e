from playwright.sync_api import expect

from nextclick_streams.events import Click
from tests.app.experiments.harness import MemoryStore
from tests.app.http.dashboard.runtimes import APRIL_14, create_runtime, load_catalog

VARIANTS = {"old": {"share": 0.5}, "sharp": {"share": 0.5}, "trial": {"shadow": True, "goal": "cart"}}


def run_experiment(is_dropped=lambda variant, index: False):
    """Return a runtime in which 1 in 2 visitors converts in variant `sharp`, and 1 in 10 in `old`."""
    runtime = load_catalog(create_runtime(variants=VARIANTS))
    variant_of = runtime.worker.experiment.get_variant
    visitor_indices = [n for n in range(1_200) if not is_dropped(variant_of(f"v{n}"), n)]
    recommendations = runtime.process_clicks(
        [Click("tents-1", APRIL_14 + n, f"v{n}") for n in visitor_indices]
    )
    runtime.process_clicks(
        [
            Click("tents-2", APRIL_14 + 9_000 + n, recommendation.visitor_id, type=kind, **fields)
            for n, recommendation in enumerate(recommendations)
            if n % (2 if recommendation.variant == "sharp" else 10) == 0
            for kind, fields in (
                ("view", {"recommendation_id": recommendation.id}),
                ("purchase", {"revenue": 40.0}),
            )
        ]
    )
    return runtime


def test_results_compare_variants_and_placements_with_intervals(open_saved_page):
    runtime = run_experiment()
    page, lines = (
        open_saved_page(runtime),
        {line["variant"]: line for line in runtime.learner.results.build_report()["variants"]},
    )
    expect(page.locator("#verdict")).to_contain_text("sharp wins on click-through, conversion and revenue")
    for name in ("old", "sharp"):
        row = page.get_by_role("group", name="By variant").locator(
            "tr", has=page.get_by_text(name, exact=True)
        )
        expected_texts = [
            "{mean:.1%}{low:.1%} to {high:.1%}".format(**lines[name][key])
            for key in ("click_through", "conversion")
        ]
        expect(row.locator(".estimate")).to_contain_text(
            [*expected_texts, f"{lines[name]['revenue_per_visitor']['mean']:.3g}"]
        )
    expect(page.get_by_role("group", name="By placement").locator("tbody tr")).to_contain_text(
        ["old", "sharp"]
    )
    expect(page.get_by_role("group", name="Shadow variants")).to_contain_text("trial")
    expect(page.locator("#results .warning")).to_have_count(0)


def test_sample_ratio_mismatch_shows_warning_and_no_winner(open_live_page):
    page = open_live_page(run_experiment(is_dropped=lambda variant, index: variant == "old" and index % 3))
    expect(page.locator("#results .warning")).to_contain_text("The split is not the configured one")
    expect(page.locator("#verdict")).to_have_text("No winner can be named.")


def test_earlier_experiment_can_be_opened(open_saved_page):
    store = MemoryStore(run_experiment().learner.results.get_changed_blobs(full_snapshot=True))
    runtime = load_catalog(create_runtime(variants={"newer": {"share": 0.5}}))
    runtime.learner.results.load_state(store)
    runtime.process_clicks([Click("tents-1", APRIL_14 + 60_000, "ann")])
    page = open_saved_page(runtime)
    expect(page.get_by_role("group", name="By variant")).to_contain_text("newer")
    page.get_by_label("Experiment").select_option(index=1)
    expect(page.locator("#verdict")).to_contain_text("sharp wins")
    expect(page.get_by_role("group", name="By placement")).to_contain_text("answers to clicks")
