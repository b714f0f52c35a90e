"""As much of the Hub as a push and a load need, on the loopback interface."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # Each a list of commits, and each of those a dictionary of all files.
        self.private = set()
        self.refuses_commits = False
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
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'user'}/{request['name']}"
            if name not in hub.repos and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(name)
            hub.repos.setdefault(name, [{}])
            return self.reply({"url": f"{hub.url}/{name}"})
        name, action = re.match(r"/api/\w+/(.+)/(preupload|commit|paths-info)/", path).groups()
        if action == "paths-info":
            return self.reply([])
        if hub.refuses_commits:
            return self.reply({"error": "No write access"}, 403)
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.repos[name].append(
            hub.repos[name][-1] | {file["path"]: base64.b64decode(file["content"]) for file in added}
        )
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        match = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        if not match or match[1] not in self.server.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, file = match.groups()
        files, commit = self.server.repos[name][-1], f"{len(self.server.repos[name]):040}"
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": commit, "private": name in self.server.private, "siblings": siblings})
        if action == "tree" and not file:
            entries = [{"path": file, "size": len(data), "oid": digest(data)} for file, data in files.items()]
            return self.reply([entry | {"type": "file"} for entry in entries])
        if action == "resolve" and file in files:
            return self.reply(files[file], ETag=digest(files[file]), X_Repo_Commit=commit)
        return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET


def digest(data):
    return hashlib.sha1(data).hexdigest()
