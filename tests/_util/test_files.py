import pytest
from plan_kit import RELEASED

from spmdsim._util import files

TEXTS = [path.read_text("utf-8") for path in sorted(RELEASED.rglob("*.*"))]
WESTERN = ["", "café", "Größe in µs × 2", "l’été — “déjà”, 5 €"]
OTHERS = ["模型/层", "данные", "→ ✓ 🚀", "θ", "─"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_text_reads_as_it_was_written(encoding, line_end):
    assert TEXTS
    for words in WESTERN + ([] if encoding == "cp1252" else OTHERS):
        for text in [f"# {words}\n{sample}" for sample in TEXTS] + [f"{sample}# {words}\n" for sample in TEXTS]:
            assert files.decode(text.replace("\n", line_end).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_last(encoding):
    text = "%0 = stablehlo.add %a, %b : tensor<8xf32>\n" * 10_000 + "// café au lait\n"
    assert files.decode(text.encode(encoding)) == text


def test_stray_bytes_spoil_nothing_else():
    assert files.decode(TEXTS[0].encode() + b"\x81\xff").startswith(TEXTS[0])
    assert files.decode(b"") == ""


@pytest.mark.parametrize("text", ["stablehlo.reshape %arg─0 : tensor<8xf32>", 'name = "€uro"', "%0:2 = f(%1[<@x>])"])
def test_utf_8_is_never_taken_for_anything_else(text):
    assert files.decode(text.encode()) == text
