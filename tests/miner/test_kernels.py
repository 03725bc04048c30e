import os
import subprocess
import sys


def test_kernels_import_without_writable_cache_directory():
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator"
    code = (
        "import nextclick_miner.drift.monitor, nextclick_miner.graphlets.index as index;"
        "print(index._find_lower_bound.stats.cache_path)"
    )
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == "None", result.stderr
