version: 1
rules:
  - id: pipeline-edit
    about: The CI pipeline is changed.
    severity: medium
    attack: T1195.002
    when: >-
      kind in ["file.create", "file.write", "file.rename"] && process.name != "git" &&
      file.target().startsWith(workspace + "/.github/workflows/")
    message: "{process.exe} changed {file.target()}"

  - id: login-guessing
    about: A server refuses many requests.
    severity: medium
    attack: T1110
    when: kind == "http.request" && verdict != "deny" && http.status in [401, 403]
    threshold: {count: 20, by: http.host, within: 1m}
    message: "{http.host} refused {count} requests"
    respond: block

  - id: archive-then-upload
    about: An archive is made, and then much is sent.
    severity: high
    attack: T1560.001
    sequence:
      within: 10m
      steps:
        - when: kind == "file.create" && process.name in ["tar", "zip"] && file.path.ext() in [".tar", ".tgz", ".gz", ".zip"]
        - when: kind == "net.send"
    message: "{process.exe} sent a mebibyte to {net.host} soon after an archive was made"

disable: [beaconing]

exceptions:
  - rule: ptrace-attempt
    when: process.exe in ["/usr/bin/gdb", "/usr/bin/strace"]
