from runpy import run_path


def test_the_reference_is_what_the_code_gives(pytestconfig):
    script = run_path(str(pytestconfig.rootpath / "scripts/make_reference.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["reference"](), "Run python scripts/make_reference.py"
