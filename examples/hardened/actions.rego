# The agent may add to its own branches. Whatever else changes a server needs a person, or is denied.
package zariba

deny contains sprintf("%s is not a branch under agent/", [ref]) if {
	some ref in array.concat(input.http.git.creates, input.http.git.updates)
	not startswith(ref, "refs/heads/agent/")
}

deny contains sprintf("the push would delete %s", [ref]) if some ref in input.http.git.deletes

ask contains sprintf("the GraphQL mutation %s", [name]) if some name in input.http.graphql.mutations

ask contains sprintf("DELETE on %s", [input.http.host]) if input.http.method == "DELETE"
