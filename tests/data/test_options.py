from memdet.data.options import DatasetOptions


def test_the_word_legacy_stands_for_each_keys_own_earlier_rule():
    options = DatasetOptions(levels="legacy", splits="legacy", class_list="legacy")
    assert (options.levels, options.splits, options.class_list) == ("bit-depth", "any-word", "as-listed")
