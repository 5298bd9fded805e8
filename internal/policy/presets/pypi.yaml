# Install packages with pip, uv or Poetry. Uploading stays closed.
version: 1
network:
  allow:
    - {host: pypi.org, protocol: https, methods: [GET, HEAD]}
    - {host: files.pythonhosted.org, protocol: https, methods: [GET, HEAD]}
