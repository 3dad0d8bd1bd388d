import pytest

import cilcore
from cilcore.inference.class_names import check_new_class_names
from support import PIXEL_CLASSIFIER, train_tiny_model, write_class_directories


def parse_pairs(text):
    pairs = [tuple(pair.strip().split("|")) for pair in text.split(";")]
    return pairs + [pair[::-1] for pair in pairs]


DISTINCT = """A+|A-; A|A-; C|C++; C++|C#; 1.5 mm|15 mm; 1-2 mm|1.2 mm; 1/2 in|1.2 in; -5 dB|5 dB;
    <5 mm|>5 mm; Rh(-)|Rh; HER2+|HER2-; Gram+ cocci|Gram- cocci; 5%|5; D00|D10; T62|T72;
    class1|class2; class1|class11; cat|bat; car|cart; A220|A320; Boeing737|Boeing787; mouse|house;
    grade A|grade B; classA|classB; crack|crack B; type II|type III; VII|VIII; typical|atypical;
    normal|abnormal; BTR60|BTR70; iPhone 6|iPhone 6s; 路面纵向裂缝|路面横向裂缝; कल|काल; O|0; +|-"""
VARIANTS = """Deep Crack|deep_crack; deep-crack|DeepCrack; T-72|t72; A+|a +; 1.5 mm|1,5mm;
    737-800|737 800; crack (deep)|crack - deep; No.5|no 5; crow's foot|crows foot; rust|rust."""
TYPOS = """inclusion|inclusions; scratch|scratches; cavity|cavities; cat|cats; crack|crak;
    pothole|pothloe; pothole|potholle; scratch|scratsh; hole|hoel; deep crack|DeepCracks;
    deep crack|deepcracks; inclusion|nclusion; café|cafe; D00|D0O; A320/321|A320_321; A|a;
    Boeing737|Boieng737; rolled-in_scale|rolled in scales"""


@pytest.mark.parametrize(("existing", "new"), parse_pairs(DISTINCT))
def test_distinct_name_is_accepted(existing, new):
    events = []
    check_new_class_names([new, existing], [existing], events.append, are_confirmed=False)
    assert not events


@pytest.mark.parametrize(("existing", "new"), parse_pairs(VARIANTS))
def test_separator_variant_is_rejected_even_if_confirmed(existing, new):
    with pytest.raises(cilcore.InputError, match="only in case, spacing or separators"):
        check_new_class_names([new], [existing], print, are_confirmed=True)


@pytest.mark.parametrize(("existing", "new"), parse_pairs(TYPOS))
def test_likely_misspelling_needs_confirmation(existing, new):
    events = []
    with pytest.raises(cilcore.InputError, match="likely misspelling"):
        check_new_class_names([new], [existing], events.append, are_confirmed=False)
    check_new_class_names([new], [existing], events.append, are_confirmed=True)
    assert [repr(existing) in event.text for event in events] == [True]


def test_learn_accepts_plural_only_when_named(cli):
    model = train_tiny_model("dilhyfs", {"inclusion": 3, "A+": 3}, **PIXEL_CLASSIFIER)
    data = write_class_directories("new", {"inclusions": 2, "A-": 2})
    assert "known class 'inclusion'" in cli("learn", model, data, status=2).err
    cli("learn", model, data, "--classes", "inclusions,A-")
    assert set(cilcore.load(model).classes) == {"inclusion", "A+", "inclusions", "A-"}
