"""As much of the Hub as a push and a load need, on the loopback interface."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # Each a list of commits, and each of those a dictionary of all files.
        self.private = set()
        self.branches = {}  # By repository and name, each like a repository.
        self.refuses_commits = self.refuses_listings = self.read_only = False
        self.outages = 0  # How many requests for a data file fail first.
        self.busy = []  # The status and headers with which commits fail first. Without a status, the line drops.
        self.gated = set()
        self.requests = []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {"Content_Length": len(data), "Content_Type": "application/json"} | headers
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            if "license: nonsense" in json.loads(body)["content"]:
                return self.reply({"errors": [{"message": '"license" must be one of [mit]'}]}, 400)
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'user'}/{request['name']}"
            if name not in hub.repos and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(name)
            hub.repos.setdefault(name, [{}])
            return self.reply({"url": f"{hub.url}/{name}"})
        name, action, revision = re.match(r"/api/\w+/(.+)/(preupload|commit|paths-info|branch)/(.+)", path).groups()
        if action == "paths-info":
            wanted = parse_qs(body.decode()).get("paths", [])
            return self.reply([entry for entry in entries(hub.repos[name][-1]) if entry["path"] in wanted])
        if action == "branch":
            hub.branches.setdefault((name, revision), [hub.repos[name][-1]])
            return self.reply({})
        if (commits := hub.repos[name] if revision == "main" else hub.branches.get((name, revision))) is None:
            return self.reply({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        if hub.refuses_commits:
            return self.reply({"error": "No write access"}, 403)
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if hub.busy:
            status, headers = hub.busy.pop(0)
            return self.reply({"error": "Busy"}, status, **headers) if status else None
        files = dict(commits[-1])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commits.append(files)
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_PUT(self):
        name = re.fullmatch(r"/api/models/(.+)/settings", self.path)[1]
        settings = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if settings.get("visibility") == "public" or settings.get("private") is False:
            self.server.private.discard(name)
        return self.reply({})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        if path.endswith("/auth-check/write"):
            return self.reply({"error": "The token is read-only"}, 403) if self.server.read_only else self.reply({})
        match = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        if not match or match[1] not in self.server.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, file = match.groups()
        if action == "resolve" and name in self.server.gated:
            return self.reply({"error": "Access is restricted"}, 401, X_Error_Code="GatedRepo")
        files, commit = self.server.repos[name][-1], f"{len(self.server.repos[name]):040}"
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": commit, "private": name in self.server.private, "siblings": siblings})
        if action == "tree" and self.server.refuses_listings:
            return self.reply({"error": "No listing"}, 404)
        if action == "tree" and not file:
            return self.reply(entries(files))
        if action == "resolve" and file.endswith(".jsonl") and self.server.outages:
            self.server.outages -= 1
            return self.reply({"error": "Unavailable"}, 503)
        if action == "resolve" and file in files:
            return self.reply(files[file], ETag=digest(files[file]), X_Repo_Commit=commit)
        return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET


def entries(files):
    return [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]


def digest(data):
    return hashlib.sha1(data).hexdigest()
