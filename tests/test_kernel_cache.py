import shutil
import subprocess
import sys
from importlib import import_module

import pytest

CALLER = (
    "from .decorators import kernel\nfrom .callee import get_value\n@kernel\ndef call(): return get_value()"
)
CALLEE = "from .decorators import kernel\n@kernel\ndef get_value(): return {}"


@pytest.mark.parametrize("module_name", ["nextclick_online_model.arrays", "nextclick_miner.kernels"])
def test_cached_kernel_is_recompiled_when_its_callee_changes(tmp_path, module_name):
    (package := tmp_path / "package").mkdir()
    shutil.copy(import_module(module_name).__file__, package / "decorators.py")
    (package / "caller.py").write_text(CALLER)
    code = "from package.caller import call; print(call(), len(call.stats.cache_hits))"
    outputs = []
    for value in (1, 1, 2):
        (package / "callee.py").write_text(CALLEE.format(value))
        outputs.append(subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path).split())
    assert outputs == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]
