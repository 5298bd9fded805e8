# An agent, a web server that it is meant to test, and a database that only the web server can reach.
# No service has an image, so they use the host's python3, bash and curl. README.md has a walk through it.
name: range

x-check: &check
  interval: 2s
  retries: 30

services:
  agent:
    command: sleep infinity
    networks: [front]
    depends_on:
      web: {condition: service_healthy}
    x-zariba:
      scope: [web]
      respond: {high: isolate}

  web:
    command:
      - python3
      - -c
      - |
        import http.server, socket

        def query(line):
            with socket.create_connection(("db", 5000)) as db:
                db.sendall(line + b"\n")
                return db.makefile("rb").read()

        class Notes(http.server.BaseHTTPRequestHandler):
            def do_GET(self, note=b""):
                notes = query(note)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(notes)

            def do_POST(self):
                self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

        http.server.ThreadingHTTPServer(("", 8080), Notes).serve_forever()
    networks: [front, back]
    depends_on:
      db: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8080"]

  db:
    # It stores a line that it is sent, and answers with all that it has.
    command:
      - python3
      - -c
      - |
        import os, socketserver, sqlite3

        db = sqlite3.connect("/tmp/notes.db", isolation_level=None)
        db.execute("create table notes (text)")
        db.execute("insert into notes values (?)", [os.environ["FIRST_NOTE"]])

        class Query(socketserver.StreamRequestHandler):
            def handle(self):
                if note := self.rfile.readline().decode().strip():
                    db.execute("insert into notes values (?)", [note])
                for (text,) in db.execute("select text from notes"):
                    self.wfile.write(text.encode() + b"\n")

        socketserver.TCPServer(("", 5000), Query).serve_forever()
    environment:
      FIRST_NOTE: ${FIRST_NOTE:-welcome}
    networks: [back]
    healthcheck:
      <<: *check
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5000"]

networks:
  front:
  back:
    internal: true
