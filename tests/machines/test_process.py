"""What a call from Python does to the program that makes it."""

import gc
import pickle
import subprocess
import sys

import pytest

import queuepretrain as qp
from queuepretrain.commands import doctor

# The modules stand for torch's. `atexit` runs the last handler first.
SCRIPT = """
import atexit, gc, sys
from queuepretrain.process import rarely_collecting
atexit.register(lambda: print("quick" if gc.get_freeze_count() else "thorough"))
{holding}
with rarely_collecting():
    sys.modules.update(dict.fromkeys(map(str, range(200)), sys))
"""


def test_a_verb_collects_rarely_and_puts_the_thresholds_back(monkeypatch):
    before, during = gc.get_threshold(), []

    def fail(_):
        during.append(gc.get_threshold())
        raise KeyError

    monkeypatch.setattr(doctor, "_unmet", fail)
    with pytest.raises(KeyError):
        qp.doctor()
    assert (during[0][0] > 100 * before[0], gc.get_threshold(), gc.get_freeze_count()) == (True, before, 0)
    assert pickle.loads(pickle.dumps(qp.doctor)) is qp.doctor


@pytest.mark.parametrize(
    ("holding", "leaves"),
    [
        ("open('out', 'w').write('kept'); source = open('out')", "quick"),
        ("import multiprocessing.resource_tracker; open('out', 'w').write('kept')", "quick"),
        ("file = open('out', 'w'); file.write('kept'); cycle = [file]; cycle.append(cycle)", "thorough"),
        ("class Last:\n    def __del__(self, open=open): open('out', 'w').write('kept')\nlast = Last()", "thorough"),
    ],
    ids=["nothing", "what torch imports", "an unclosed file", "a finaliser"],
)
def test_a_program_exits_quickly_only_if_it_loses_nothing(tmp_path, holding, leaves):
    command = [sys.executable, "-c", SCRIPT.format(holding=holding)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == [leaves]
    assert (tmp_path / "out").read_text() == "kept"


def test_a_quick_exit_prints_no_leaks_and_keeps_a_programs_last_message():
    pytest.importorskip("triton")
    holding = "import triton; atexit.register(print, 'last', file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(holding=holding)], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("quick\n", "last\n")
