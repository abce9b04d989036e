import numpy as np
import pytest

from examples import embed_hierarchy, hierarchies

EDGES = [("café", "place"), ("sea lion", "seal"), ("seal", "place")]


@pytest.mark.parametrize(
    "data",
    [
        "café\tplace\nsea lion\tseal\nseal\tplace\n".encode(),
        "\ufeffChild;Parent\r\n\r\ncafé;place\r\n;\r\nsea lion; seal\r\nseal;place".encode(),
        'My tree, 2026\n\nPARENT,CHILD,\nplace,café,\nseal,"sea lion",\nplace,seal,\n'.encode(),
        "café\tplace\rsea lion\tseal\rseal\tplace".encode("utf-16"),
        "id,child,,parent,note\n1,café,,place\n2,sea lion,,seal,x\n3,seal,,place,".encode(),
        "café,place\nsea lion,seal\nseal,place".encode("cp1252"),
        'café   place\n"sea lion"  seal\nseal place\n'.encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "tree").write_bytes(data)
    assert hierarchies.read_edges(tmp_path / "tree") == EDGES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("a,b\nb,a", "its own ancestor"),
        ("a,b\nb,c,d\nb,e", "line 2"),
        ("from,to\na,b\nb,c", "If it is a header"),
    ],
)
def test_bad_files_are_named(tmp_path, text, cause):
    (tmp_path / "tree").write_text(text)
    with pytest.raises(ValueError, match=f"tree: .*{cause}"):
        hierarchies.read(tmp_path / "tree")


def test_wordnet_lines(tmp_path):
    (path := tmp_path / "data.noun").write_text(
        "  1 licence\n01 03 n 01 thing 0 001 ~ 02 n 0000 | a\n"
        "02 03 n 02 dog 0 hound 0 001 @ 01 n 0000 | b @ c\n03 03 n 01 Rex 0 001 @i 02 n 0000 | d\n"
    )
    assert len(hierarchies.read(path).pairs) == 3
    assert hierarchies.read(path, "dog.02").names == ["Rex.03", "dog.02"]


def test_the_mammals_and_the_scores():
    mammals = hierarchies.read(embed_hierarchy.MAMMALS)
    assert (len(mammals.names), len(mammals.pairs)) == (1182, 6542)
    # From node 0, a stranger lies between its two ancestors.
    points = np.array([[0.0], [0.1], [0.2], [0.3]])
    assert embed_hierarchy.evaluate(points, np.array([[0, 1], [0, 3]])) == pytest.approx(
        (5 / 6, 1.5)
    )
