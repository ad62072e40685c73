"""A stand-in for Cloud Storage on loopback, with the parts of its JSON API that gcsfs and TensorStore use.

As the real one does, it knows no folders, honours `ifGenerationMatch`, and creates a bucket when asked to.
`python bucket.py PORT [DELAY]` serves the bucket `study` until it is killed.
"""

import email
import http.server
import itertools
import json
import re
import sys
import threading
import time
import urllib.parse

_OBJECT = re.compile(r"(?:/download|/upload)?/storage/v1/b(?:/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.+))?)?)?/?")


def client_environment(port):
    """Points every client at the stand-in, and keeps each from looking for credentials."""
    url = f"http://127.0.0.1:{port}"
    return {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    }


class Storage(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port=0, delay=0.0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.buckets = {"study": {}}
        self.requests = []
        self.refused_uploads = None
        """A pattern of the names whose uploads get an error that gcsfs does not retry."""
        self.delay = delay
        """The seconds that are added to each request."""
        self.refusals = {}
        """By verb, the status and the message with which the real one refuses a caller."""
        self.uploads = {}
        self.generations = itertools.count(1)
        self.guard = threading.Lock()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients get killed.
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionResetError
        time.sleep(self.server.delay)
        with self.server.guard:
            self.server.requests.append((self.command, urllib.parse.unquote(self.path)))
            status, content, *headers = self.answer(_OBJECT.fullmatch(url.path))
        if isinstance(content, str):
            content = {"error": {"code": status, "message": content}}
        if isinstance(content, dict):
            headers.append(("Content-Type", "application/json"))
            content = json.dumps(content).encode()
        self.send_response(status)
        for header in [*headers, ("Content-Length", len(content))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, match):
        if self.command in self.server.refusals:
            return self.server.refusals[self.command]
        if match is None:
            return 501, "The stand-in does not know this request."
        self.bucket = match["bucket"]
        if self.bucket is None:
            self.server.buckets[json.loads(self.body)["name"]] = {}
            return 200, {}
        self.objects = self.server.buckets.get(self.bucket)
        if self.objects is None:
            return 404, "The specified bucket does not exist."
        if not match["objects"]:
            return 200, {"kind": "storage#bucket", "name": self.bucket}
        if match["name"] is None:
            return self.list() if self.command == "GET" else self.upload()

        source, _, target = match["name"].partition(f"/rewriteTo/b/{self.bucket}/o/")
        name = urllib.parse.unquote(source)
        if refusal := self.unmet_condition(name):
            return refusal
        if name not in self.objects:
            return 404, "No such object."
        if target:
            _, described = self.store(urllib.parse.unquote(target), self.objects[name][1])
            return 200, {"done": True, "resource": described}
        if self.command == "DELETE":
            del self.objects[name]
            return 204, b""
        return self.download(name) if self.query.get("alt") == "media" else (200, self.describe(name))

    def unmet_condition(self, name):
        generation = str(self.objects.get(name, (0,))[0])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, "At least one of the pre-conditions you specified did not hold."
        if name in self.objects and self.query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        return None

    def describe(self, name):
        generation, data = self.objects[name]
        times = dict.fromkeys(["timeCreated", "updated"], "2020-01-01T00:00:00.000Z")
        return {"bucket": self.bucket, "name": name, "size": str(len(data)), "generation": str(generation), **times}

    def list(self):
        prefix = self.query.get("prefix", "")
        items, prefixes = [], set()
        for name in sorted(self.objects):
            if not name.startswith(prefix) or name < self.query.get("startOffset", ""):
                continue
            if name >= self.query.get("endOffset", name + "~"):
                continue
            child, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                prefixes.add(f"{prefix}{child}/")
            else:
                items.append(self.describe(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def download(self, name):
        generation, data = self.objects[name]
        headers = [("x-goog-generation", generation), ("x-goog-stored-content-length", len(data))]
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted is None:
            return 200, data, *headers
        first, last = wanted.groups()
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        if not part:
            return 416, "The range is not satisfiable."
        return 206, part, *headers, ("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")

    def upload(self):
        if "upload_id" in self.query:
            name, self.query, parts = self.server.uploads[self.query["upload_id"]]
            parts.append(self.body)
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", ("Range", f"bytes=0-{sum(map(len, parts)) - 1}")
            return self.store(name, b"".join(parts))
        if self.query["uploadType"] == "media":
            return self.store(self.query["name"], self.body)
        if self.query["uploadType"] == "resumable":
            number = str(next(self.server.generations))
            self.server.uploads[number] = (json.loads(self.body)["name"], self.query, [])
            return 200, b"", ("Location", f"http://{self.headers['Host']}{self.path}&upload_id={number}")

        boundary = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary()
        _, metadata, data, _ = (b"\n" + self.body).split(b"\n--" + boundary.encode())
        return self.store(json.loads(metadata.partition(b"\n\n")[2])["name"], data.partition(b"\n\n")[2])

    def store(self, name, data):
        if self.server.refused_uploads and re.search(self.server.refused_uploads, name):
            return 405, "The test refuses this upload."
        if refusal := self.unmet_condition(name):
            return refusal
        self.objects[name] = (next(self.server.generations), data)
        return 200, self.describe(name)


if __name__ == "__main__":
    Storage(int(sys.argv[1]), *map(float, sys.argv[2:])).serve_forever()
