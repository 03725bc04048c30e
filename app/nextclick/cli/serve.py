"""`nextclick serve`"""

from nextclick.cli import options


def run_command(
    state: options.RequiredState,
    host: options.Host = None,
    port: options.Port = None,
    items: options.Items = None,
    force: options.Force = False,
    config: options.Config = None,
    format: options.Format = None,
    model: options.Model = None,
    exclude: options.Exclude = None,
    window: options.Window = None,
    min_support: options.MinSupport = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Serve the HTTP API and the dashboard on a state directory, without a broker."""
    from nextclick.http.server import create_listener, serve_in_thread
    from nextclick.state.directory import StateDirectory

    with StateDirectory(state) as state_directory:
        settings = state_directory.resolve_settings(
            config,
            host=host,
            port=port,
            format=format,
            model=model,
            exclude=exclude,
            window=window,
            min_support=min_support,
            seed=seed,
            device=device,
            set=set_,
        )
        # Bind the socket and read the catalogue first, so that a failure leaves the state directory unchanged.
        with create_listener(settings.http) as listener:
            from nextclick.http.apps import build_worker_app
            from nextclick.learning.webhook import get_webhook_url
            from nextclick.runtimes.process import install_signal_handlers, tune_interpreter
            from nextclick.runtimes.serve.backend import ServeBackend

            get_webhook_url()
            entries = []
            if items:
                from nextclick_streams.readers import read_items

                entries = read_items(items, settings.input)
            backend = ServeBackend(state_directory, settings, entries, force)
            stop = install_signal_handlers()
            # A request releases the GIL dozens of times, also while a thread parses a feed.
            tune_interpreter(switch_interval_seconds=1e-4)
            with (
                backend.run_learner(),
                serve_in_thread(build_worker_app(backend), settings.http, listener) as url,
            ):
                print(
                    f"Serving {backend.worker.version.label} from {state} at {url} (API: {url}/docs)",
                    flush=True,
                )
                backend.run(stop)
