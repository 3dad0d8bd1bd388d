from cilcore.tables import print_table


def test_print_table_aligns_by_display_width(capsys):
    print_table([["Class", "n"], ["亀裂", "十"], ["cafe\u0301", "100"], ["ひび割れ", "7"]])
    assert capsys.readouterr().out.splitlines() == [
        "Class       n",
        "亀裂       十",
        "cafe\u0301      100",
        "ひび割れ    7",
    ]


def test_print_table_neither_wraps_nor_parses_markup(capsys):
    name = "[bold]a[/bold] :smile: " * 10
    print_table([[name, "x", "1"], ["b\n", "yy", ""]], text_columns=2)
    assert capsys.readouterr().out.splitlines() == [
        f"{name}  x   1",
        "b\\n".ljust(len(name)) + "  yy",
    ]
