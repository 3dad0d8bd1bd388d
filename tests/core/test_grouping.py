from cilcore.grouping import leaders


def test_leaders_maps_names_to_component_minimum_in_input_order():
    result = leaders(iter("edcbaf"), [["e", "d", "c"], ["c", "a"], ["f"]])
    assert list(result.items()) == list(zip("edcbaf", "aaabaf", strict=True))
