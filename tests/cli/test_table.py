"""The layout that all commands use for their tables."""

from ds_gradfix.terminal import table


def test_columns_line_up_across_headings():
    rows = ["A heading is wider than any cell", ("a", "bb", "one"), "", ("cccc", "", "two")]
    assert table(rows, indent=" ") == ["A heading is wider than any cell", " a     bb  one", "", " cccc      two"]


def test_only_the_last_column_is_wrapped_and_only_on_request(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = [("name", "word " * 7 + "end"), ("n" * 30, "text")]
    assert table(rows, wrap=True) == ["name  " + "word " * 6 + "word", "      end", "n" * 30, "      text"]
    assert table(rows) == ["name".ljust(32) + "word " * 7 + "end", "n" * 30 + "  text"]


def test_control_characters_are_spelt_out_before_the_cells_are_measured():
    assert table(["\n", ("\x1b", "a\nb"), ("x", "c")]) == ["\\n", "\\x1b  a\\nb", "x     c"]
