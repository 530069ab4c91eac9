"""The page at /, in Chromium, by keyboard alone."""

import time

import pytest
from support import peers
from support.server.serving import serving, wait_until

import qdiff

MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 1</script>' + "w" * 80


@pytest.fixture(scope="module")
def browser():
    with peers.package("playwright.sync_api").sync_playwright() as playwright:
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(
            executable_path=peers.program("chromium"), args=["--disable-gpu", no_network]
        )
        yield chromium
        chromium.close()


def tab_to(page, selector, key="Tab"):
    for _ in range(20):
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
        page.keyboard.press(key)
    pytest.fail(f"the keyboard does not reach {selector}")


def test_a_chat_on_a_phone(browser, model, tmp_path, monkeypatch):
    page, urls, errors = browser.new_page(viewport={"width": 320, "height": 640}), [], []
    page.set_default_timeout(40_000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    keys, auth = page.keyboard, {"x-api-key": "secret"}
    with serving(model, api_keys=("secret",)) as server:
        page.goto(server.url)
        page.wait_for_selector("#key:focus")
        keys.type("secret\n")
        page.get_by_text("model.gguf, under exact:").wait_for()
        for name, value in ("max_tokens", "20"), ("seed", "-1"), ("temperature", "0.9"):
            tab_to(page, f"[name={name}]", "Shift+Tab")
            keys.type(value)
        tab_to(page, "#text")
        keys.insert_text(MARKUP)
        keys.press("Enter")
        page.wait_for_selector(".proof")
        assert (page.inner_text(".question"), page.title()) == (MARKUP, "qdiff")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        tab_to(page, ".receipt", "Shift+Tab")
        with page.expect_download() as download:
            keys.press("Enter")
        download.value.save_as(tmp_path / "receipt")
        result = qdiff.verify(tmp_path / "receipt", model.file, threads=1)
        assert (result.verified, result.digest) == (True, page.inner_text(".digest"))
        assert "temperature of 0.9" in result.summary

        tab_to(page, ".again", "Shift+Tab")
        keys.press("Enter")
        assert result.digest in page.inner_text(".result.good")

        # An answer that is known to be long, and is slow enough to be stopped.
        step = model.scheduler.step
        monkeypatch.setattr(model.scheduler, "step", lambda: time.sleep(0.05) or step())
        page.press("#clear", "Enter")
        page.fill("[name=max_tokens]", "8000")
        page.fill("[name=temperature]", "0")
        tab_to(page, "#text")
        keys.type("More\n")
        page.wait_for_selector("[aria-busy=true] .content:not(:empty)")
        tab_to(page, "#stop")
        keys.press("Enter")
        page.get_by_text("Stopped").wait_for()
        wait_until(lambda: b"qdiff_queue 0" in server.send("/metrics", None, auth).body)
        assert b'status="499"' in server.send("/metrics", None, auth).body
        page.close()
    assert ([url for url in urls if not url.startswith(server.url)], errors) == ([], [])
