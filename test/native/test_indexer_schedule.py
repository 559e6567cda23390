"""The indexer's kernel shares out its work by code that a CPU can run."""

from trials import run_check


def test_ranges_score_each_key_once_and_cost_about_the_same(tmp_path):
    assert run_check("indexer_check.cpp", tmp_path) == (0, "")
