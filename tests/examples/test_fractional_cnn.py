import re

from examples import fractional_cnn


def test_short_run_learns_with_one_compilation(tmp_path, capsys):
    picture = tmp_path / "regions.png"
    fractional_cnn.main(["--steps=30", "--depth=1", "--draws=2", f"--picture={picture}"])
    printed = capsys.readouterr().out
    assert "compilations of the training step: 1\n" in printed
    accuracies = [float(percent) for percent in re.findall(r"([\d.]+)%", printed)]
    assert len(accuracies) == 2 and min(accuracies) > 50  # chance is 10
    assert picture.read_bytes().startswith(b"\x89PNG")
