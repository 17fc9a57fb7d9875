"""Where a test's Holon looks for GitHub unless the test gives it a stand-in."""

import functools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Down(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(503)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


@functools.cache
def outage_url():
    """It answers 503, which the poller bears in silence, so no test's inbox gets a notice."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Down)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
