from scripts import operators_page


def test_the_page_is_current():
    written = operators_page.PAGE.read_text(encoding="utf-8")
    assert written == operators_page.page(), "run `python scripts/operators_page.py`"
