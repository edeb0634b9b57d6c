"""As much of S3 as reading needs, on loopback. Each subfolder of `folder` is a bucket."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

STAMP = "<LastModified>2020-01-01T00:00:00Z</LastModified>"


@contextmanager
def serving_s3(folder, may_list=True):
    """Yields the endpoint. Without the right to list, S3 answers "forbidden" for a missing key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            file, query = folder / unquote(url.path).lstrip("/"), parse_qs(url.query)
            if file.is_file():
                first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
                self.answer(200, file.read_bytes()[int(first) : int(last) + 1 if last else None])
            elif "list-type" in query and may_list:
                self.answer(200, listing(file, query.get("prefix", [""])[0]))
            else:
                status, code = (404, "NoSuchKey") if may_list else (403, "AccessDenied")
                self.answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

        do_HEAD = do_GET

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def listing(bucket, prefix):
    sizes = {str(file.relative_to(bucket)): file.stat().st_size for file in sorted(bucket.rglob("*")) if file.is_file()}
    keys = [key for key in sizes if key.startswith(prefix)]
    entries = "".join(f"<Contents><Key>{key}</Key><Size>{sizes[key]}</Size>{STAMP}</Contents>" for key in keys)
    return f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{entries}</ListBucketResult>".encode()
