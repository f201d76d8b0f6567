import numpy as np
import pytest

from examples import word2vec

TOPICS = [
    ["red", "green", "blue", "pink", "grey", "brown", "black"],
    ["café", "thé", "lait", "eau", "jus", "vin", "पानी"],
]


def test_words_of_one_topic_end_up_nearest(tmp_path, capsys):
    rng, path = np.random.default_rng(0), tmp_path / "text.txt"
    lines = [", ".join(rng.choice(TOPICS[i % 2], 50)).capitalize() + "." for i in range(20)]
    path.write_text("\r\n".join(lines), "utf-8-sig")
    word2vec.main([f"--text={path}", "--steps=30", "--words", "Red", "café"])
    size, _, *rows = capsys.readouterr().out.splitlines()
    assert size == "1,000 words, 14 distinct"
    assert [set(row.replace(",", "").split()) for row in rows] == list(map(set, TOPICS))

    with pytest.raises(SystemExit, match="is not ascii: pass --encoding"):
        word2vec.main([f"--text={path}", "--encoding=ascii"])
