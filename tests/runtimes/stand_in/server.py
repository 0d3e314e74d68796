"""A server of streamed completions. Its first argument names a fault, and its last ones are a host and a port."""

import http.server
import json
import os
import sys
import time

fault = sys.argv[1]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if fault == "never ready" else 200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if fault == "dies":
            print("CUDA out of memory", flush=True)
            os._exit(9)
        self.send_response(500 if fault == "500" else 200)
        self.end_headers()
        events = {"error": [{"error": "engine dead"}], "short": [{}]}.get(fault, [{}] * 3)
        time.sleep(60 if fault == "hangs" else 0.2)
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            time.sleep(0.1)
        if fault == "none":
            self.wfile.write(b'data: {"usage": {"prompt_tokens": 8, "completion_tokens": 4}}\n\n')


http.server.ThreadingHTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
