"""`nextclick feed`"""

from typing import Annotated

from typer import Option

from nextclick.cli import options
from nextclick.settings import load_settings


def run_command(
    kafka: options.Kafka = None,
    sessions: Annotated[int, Option(min=1, max=1_000_000)] = 20_000,
    speed: Annotated[float | None, Option(help="Times as fast as it happened. Default: at once.")] = None,
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """Play a synthetic shop, with a planted drift, into Kafka."""
    from nextclick.runtimes.kafka.cluster.producer import produce_events
    from nextclick_simulator.synthetic import Drift, Shop

    shop = Shop(drifts=[Drift(at=sessions // 2, route=("tents", "stoves", "lanterns"), before=0, after=0.03)])
    click_count = produce_events(
        load_settings(config, set=set_), kafka, shop.clicks(sessions), shop.entries(), speed
    )
    print(f"Sent {click_count:,} clicks.")
