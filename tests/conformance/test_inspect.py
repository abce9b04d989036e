import json

import numpy as np

import refopt
from tests.support import command


def test_inspect_describes_and_compares(tmp_path, capsys):
    for name, step, last in (("a", 1, np.nan), ("b", 2, 5)):
        refopt.save(
            tmp_path / name,
            {"[bold]w": refopt.LionState(step, exp_avg=np.array([3, -1, last], "f"))},
        )
    a, b = tmp_path / "a", tmp_path / "b"
    text = command(capsys, "inspect", a)[1]
    assert "[bold]w" in text and "float32[3] -1 to 3, mean 1, rms 2.24, 1 NON-FINITE" in text
    assert (
        json.loads(command(capsys, "inspect", a, "--json")[1])["[bold]w"]["exp_avg"]["nonfinite"]
        == 1
    )
    status, text = command(capsys, "inspect", a, b)
    assert status == 1 and "w/step: 1 against 2" in text and "1 of 3 elements differ" in text
    assert command(capsys, "inspect", a, a) == (0, "The records are equal.")
    b.write_bytes(b.read_bytes()[:-9])
    assert command(capsys, "inspect", b) == (
        2,
        f"refopt inspect: {b}: its checksum is wrong: the file is truncated or corrupt",
    )
