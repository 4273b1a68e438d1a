import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from loopback import serving
from playwright.sync_api import expect
from programs import chromium
from toy import toy_images

import cloneward
from cloneward.randomness import generator
from cloneward.serving import access
from cloneward_runtime.state import State

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
HONEST = toy_images(8, 7).floats()
FOREIGN = torch.rand(200, 1, 16, 16, generator=generator(0))
TOKEN = "open-sesame"
OWNER = {"Authorization": f"Bearer {TOKEN}"}
MARKUP = '"><img src=x onerror=alert(1)>&amp; 100%41'


@pytest.fixture(scope="module")
def gated():
    return cloneward.load(FIXTURES / "watermark-4.safetensors")


@pytest.fixture
def server(gated, tmp_path, monkeypatch):
    monkeypatch.delenv("CLONEWARD_TOKEN", raising=False)
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", TOKEN)
    with serving(gated, client_header="X-Client", quota=100, state=tmp_path) as server:
        yield server


def send(server, name, images=HONEST[:1]):
    body = {"instances": images.tolist()}
    return server.post("/v1/models/model:predict", json=body, headers={"X-Client": name.encode()}).status_code


def sign_in(server):
    assert server.post("/dashboard", data={"action": "sign-in", "token": TOKEN}).status_code == 303
    return re.search(r'name="proof" value="(\w+)"', server.get("/dashboard").text)[1]


def test_an_owner_signs_in_finds_a_client_and_acts_in_a_real_browser(server, tmp_path):
    assert send(server, "ann", HONEST) == send(server, MARKUP, FOREIGN[:40]) == 200
    assert {send(server, f"new {n}", images) for n, images in enumerate(FOREIGN[40:].split(5))} == {200}
    state, odd = State(tmp_path), "two\nlines\u202e"
    with state.transaction([odd, *(f"idle {number:04}" for number in range(3000))]):
        state.execute("INSERT INTO cloneward_evidence (position, client, size) VALUES (0, 'ann', 5000)")
    with chromium() as browser:
        page, urls, complaints = browser.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: "401" in message.text or complaints.append(message.text))

        def press(label, within=page):
            with page.expect_navigation():
                within.get_by_text(label, exact=True).click()

        def find(name):
            page.fill("[name=q]", name)
            press("Find")

        page.goto(str(server.base_url.join("/dashboard")))
        for token in ("wrong", TOKEN):
            assert "ann" not in page.inner_text("body")
            page.fill("#token", token)
            press("Sign in")
        assert page.evaluate("document.cookie") == "" and page.locator("img").count() == 0
        expect(page.locator("progress").first).to_have_css("height", "4px")  # the policy admits the style
        expect(page.locator("tbody")).to_have_count(50)

        thief = page.locator("tbody").first
        assert thief.locator("bdi").inner_text() == MARKUP and "40 of 100" in thief.inner_text()
        assert server.get("/alarms", headers=OWNER).json()[1]["evidence"] in thief.inner_text()
        press("Block", thief)
        press("Clear alarm")
        assert send(server, MARKUP) == 403 and "Alarm" not in thief.inner_text()
        press("Unblock")
        press("Clear", page.locator("#pooled"))
        assert send(server, MARKUP) == 200 and server.get("/alarms", headers=OWNER).json() == []

        find("IDLE 29")
        press("Next")
        assert page.locator("bdi").all_inner_texts() == [f"idle {number}" for number in range(2950, 3000)]
        find("lines")
        press("Block")
        assert page.inner_text("th > bdi") == r"two\nlines\u202e" and state.account(odd).blocked
        find("ann")
        assert "5.0 kB" in page.inner_text(".tiles")
        page.get_by_text("Erase…").click()
        press("Erase 1 image")
        assert state.execute("SELECT client FROM cloneward_evidence") == [(None,)]
        press("Sign out")
        expect(page.locator("#token")).to_be_visible()
    assert not complaints and all(url.startswith(f"{server.base_url}/dashboard") for url in urls)
    assert TOKEN not in "".join(urls)


def test_only_the_token_or_its_living_session_opens_the_page(server, monkeypatch):
    assert send(server, "ann") == 200
    refused = [
        server.get("/dashboard", params={"token": TOKEN}, headers=who) for who in ({}, {"X-Client": "x"})
    ]
    assert [(reply.status_code, "ann" in reply.text) for reply in refused] == [(401, False), (403, False)]
    page = server.get("/dashboard?page=9999&sort=nothing", headers=OWNER)
    assert ">ann<" in page.text and "default-src 'none'" in page.headers["Content-Security-Policy"]
    sign_in(server)
    ((name, session),) = server.cookies.items()
    assert TOKEN not in session and server.get("/clients").status_code == 401
    assert server.get("/dashboard", headers={"X-Client": "ann"}).status_code == 403
    assert server.get("/dashboard", headers={"Cookie": f"{name}=9{session}"}).status_code == 401
    monkeypatch.setattr(access, "time", SimpleNamespace(time=lambda: int(session.partition(".")[0])))
    assert server.get("/dashboard").status_code == 401


def test_a_form_that_is_not_the_pages_own_changes_nothing(server):
    block = {"action": "block", "client": "ann"}
    proof = sign_in(server)
    for form in (block, block | {"proof": "é"}):
        for who in ({}, OWNER):
            assert server.post("/dashboard", data=form, headers=who).status_code == 403
    assert server.get("/dashboard", params=block | {"proof": proof}).status_code == 200
    assert server.post("/dashboard", content=b"x" * 20_000).status_code == 413
    assert send(server, "ann") == 200
    server.cookies.clear()
    assert server.post("/dashboard", data=block | {"proof": proof}).status_code == 401
    assert send(server, "ann") == 200


def test_a_program_blocks_a_client_and_lifts_the_block(server):
    assert server.put("/blocks?client=ann", headers=OWNER).json() == {"name": "ann", "blocked": True}
    assert send(server, "ann") == 403 and server.get("/clients", headers=OWNER).json()[0]["blocked"]
    assert server.delete("/blocks?client=ann", headers=OWNER).status_code == send(server, "ann") == 200
    for route in ("/blocks", "/blocks?client=", "/evidence?client=%00"):
        assert server.delete(route, headers=OWNER).status_code == 400
