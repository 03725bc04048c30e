"""`nextclick run`"""

from enum import StrEnum
from typing import Annotated, Literal

from typer import Option

from nextclick.cli import options


class RoleChoice(StrEnum):
    WORKER = "worker"
    LEARNER = "learner"
    TRAINER = "trainer"
    MINER = "miner"


def run_command(
    kafka: options.Kafka = None,
    role: Annotated[
        list[RoleChoice] | None,
        Option(
            help="A worker sessionizes and answers. The learner trains and mines; a trainer and miners "
            "do that apart. Default: worker and learner."
        ),
    ] = None,
    runner: Annotated[Literal["confluent", "faust"], Option(help="What carries the worker.")] = "confluent",
    state: options.State = None,
    items: options.Items = None,
    force: options.Force = False,
    host: options.Host = None,
    port: options.Port = None,
    config: options.Config = None,
    format_: options.Format = None,
    model: options.Model = None,
    exclude: options.Exclude = None,
    window: options.Window = None,
    min_support: options.MinSupport = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Answer the clicks in Kafka, and keep learning from them."""
    from nextclick.runtimes.kafka.system import run_roles

    run_roles(
        role or [RoleChoice.WORKER, RoleChoice.LEARNER],
        runner,
        state,
        items,
        force,
        config,
        kafka=kafka,
        host=host,
        port=port,
        format=format_,
        model=model,
        exclude=exclude,
        window=window,
        min_support=min_support,
        seed=seed,
        device=device,
        set=set_,
    )
