# Download Go modules and toolchains through the public proxy, and check them.
version: 1
network:
  allow:
    - {host: proxy.golang.org, protocol: https, methods: [GET, HEAD]}
    - {host: sum.golang.org, protocol: https, methods: [GET, HEAD]}
    - {host: vuln.go.dev, protocol: https, methods: [GET, HEAD]}
    # The proxy redirects large downloads to its bucket.
    - {host: storage.googleapis.com, protocol: https, methods: [GET, HEAD], paths: ["/proxy-golang-org-prod/**"]}
