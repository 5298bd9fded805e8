# Keep all that an investigation could want: every packet, the models' transcripts and each new program. It opens no host.
version: 1
capture: {mode: full, opaque: true}
models: {store_text: true}
evidence: {executed: true}
