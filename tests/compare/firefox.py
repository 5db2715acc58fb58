"""Drives stock Firefox over Marionette, its built-in WebDriver protocol.

Playwright needs its own build of Firefox, or BiDi commands that the ESR release lacks.
"""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 90
PREFERENCES = {
    "marionette.port": 0,
    "remote.prefs.recommended": False,  # which would relax the rules for local files
    "browser.download.folderList": 2,  # use browser.download.dir
    "browser.download.alwaysOpenPanel": False,
    "browser.startup.page": 0,
    "browser.startup.homepage_override.mstone": "ignore",
    "browser.aboutwelcome.enabled": False,
    "browser.preonboarding.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.newtab.preload": False,
    "dom.ipc.processPrelaunch.enabled": False,
    # No network, telemetry or updates.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "dom.push.connection.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)
    return value


class Firefox:
    """Each message is JSON, preceded by its length and a colon."""

    def __init__(self, stream):
        self._stream = stream
        self._receive_message()  # the server's greeting
        self.send_command("NewSession")

    def _receive_message(self):
        length = b"".join(iter(lambda: self._stream.read(1).strip(b":"), b""))
        return json.loads(self._stream.read(int(length)))

    def send_command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive_message()
        assert error is None, error
        return result.get("value")

    def evaluate(self, expression):
        return self.send_command("ExecuteScript", script=f"return {expression}", args=[])

    def press_key(self, key):
        actions = [{"type": event, "value": key} for event in ("keyDown", "keyUp")]
        self.send_command(
            "PerformActions", actions=[{"type": "key", "id": "k", "actions": actions}]
        )

    def click_element(self, selector, click_count=1):
        element = self.send_command("FindElement", using="css selector", value=selector)
        actions = [{"type": "pointerMove", "origin": element, "x": 0, "y": 0}]
        actions += [
            {"type": event, "button": 0} for event in ("pointerDown", "pointerUp")
        ] * click_count
        self.send_command(
            "PerformActions", actions=[{"type": "pointer", "id": "p", "actions": actions}]
        )


@contextmanager
def launch_firefox(executable, profile_directory, download_directory):
    preferences = PREFERENCES | {"browser.download.dir": str(download_directory)}
    lines = (
        f"user_pref({json.dumps(key)}, {json.dumps(value)});\n"
        for key, value in preferences.items()
    )
    profile_directory.mkdir()
    (profile_directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--marionette", "--profile", profile_directory]
    environment = os.environ | {"HOME": str(profile_directory), "MOZ_CRASHREPORTER_DISABLE": "1"}
    port_file = profile_directory / "MarionetteActivePort"
    with subprocess.Popen(command, env=environment) as process:
        try:
            port = int(wait_until(lambda: port_file.exists() and port_file.read_text()))
            with (
                socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.terminate()
