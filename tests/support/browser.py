"""A network and a Chromium instance for the console's tests."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from depute.auth.data_directory import BROKER_NAME
from depute.server.serving import Listener
from depute_broker.network import create_network_app
from support.processes import build_environment
from support.servers import Server, serve_on_thread

expect.set_options(timeout=20_000)


@contextmanager
def serve_console(agents, data_directory, **settings):
    listener = Listener("127.0.0.1", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPUTE_DATA", str(data_directory))
        app = create_network_app(agents, listener, data=data_directory, **settings)
        with serve_on_thread(app, listener), sync_playwright() as playwright:
            flags = ["--enable-experimental-web-platform-features", "--enable-features=WebMCP"]
            yield SimpleNamespace(
                server=Server(listener.url, data_directory, BROKER_NAME),
                browser=playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags),
                create_sign_in_link=lambda: app.state.sign_in.create_link(listener.url),
            )


@contextmanager
def open_page(site, **context_options):
    """A page signed in as an approver. An uncaught error or a content security policy violation fails the test."""
    page_errors = []
    with site.browser.new_context(base_url=site.server.url, **context_options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error.stack))
        page.add_init_script("addEventListener('securitypolicyviolation', (e) => { throw Error(e.violatedDirective) })")
        page.goto(site.create_sign_in_link())
        page.wait_for_url("**/#/")
        yield page
    assert page_errors == []


def run_snippet(site, page, language):
    """Run the snippet that `page` shows, unchanged, and return its standard output."""
    command = [sys.executable if language == "python" else "/bin/sh", "-c", page.locator("pre").inner_text()]
    env = build_environment(DEPUTE_TOKEN=site.server.local_token, no_proxy="127.0.0.1")
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def click_button(scope, name):
    get_button(scope, name).click()


def confirm_action(scope, name):
    """Press the button `name` and confirm its dialog. The keyboard is not subject to the pointer guard's delay."""
    button = get_button(scope, name)
    button.press("Enter")
    button.page.get_by_role("dialog").get_by_role("button", name="Yes, ").press("Enter")


def refresh_page(page):
    """Make the page poll now."""
    page.evaluate("dispatchEvent(new Event('refresh'))")
