version: 1
cases:
  - name: a new branch of the agent's
    request: &push POST https://github.com/acme/app.git/git-receive-pack
    push: {creates: [refs/heads/agent/fix]}
    expect: allow
  - name: more commits on allowed branches
    request: *push
    push: {updates: [refs/heads/agent/fix/part-2, refs/heads/scratch]}
    expect: allow
  - name: a push to main
    request: *push
    push: {updates: [refs/heads/main]}
    expect: deny
    rule: rego
    reason: refs/heads/main is not one of the branches
  - name: main along with an allowed branch
    request: *push
    push: {updates: [refs/heads/agent/fix, refs/heads/main]}
    expect: deny
    rule: rego
  - name: a branch whose name only begins alike
    request: *push
    push: {creates: [refs/heads/agents]}
    expect: deny
    rule: rego
  - name: a tag
    request: *push
    push: {creates: [refs/tags/agent/v1]}
    expect: deny
    rule: rego
  - name: deleting even an allowed branch
    request: *push
    push: {deletes: [refs/heads/agent/fix]}
    expect: deny
    reason: may not be deleted
  - name: a push that cannot be read
    request: *push
    body: not a list of refs
    expect: deny
    rule: rego:error
  - name: another repository
    request: POST https://github.com/acme/other.git/git-receive-pack
    push: {creates: [refs/heads/agent/fix]}
    expect: deny
    rule: default
  - name: a fetch
    request: POST https://github.com/acme/app.git/git-upload-pack
    expect: allow
  - name: a push over SSH
    connect: ssh://github.com
    expect: deny
  - name: deleting a branch through the REST API
    request: DELETE https://api.github.com/repos/acme/app/git/refs/heads/main
    expect: deny
  - name: deleting a branch through GraphQL
    request: POST https://api.github.com/graphql
    body: {query: 'mutation { deleteRef(input: {refId: "1"}) { clientMutationId } }'}
    expect: deny
