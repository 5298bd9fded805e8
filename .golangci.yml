version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - misspell
    - nilnesserr
    - nolintlint
    - revive
    - unconvert
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      - linters: [errcheck]
        text: 'Error return value of `(.*\.)?(Close|Fprint(f|ln)?)` is not checked'

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
