"""A package, so that package-scoped fixtures close the browser: Playwright runs an event loop until then."""
