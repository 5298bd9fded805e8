# Push to these branches only, and delete nothing.
package zariba

# In a pattern, * stays between slashes and ** does not.
branches := ["agent/**", "scratch"]

allowed(ref) if {
	some branch in branches
	glob.match($"refs/heads/{branch}", ["/"], ref)
}

deny contains $"{ref} is not one of the branches that may be pushed to: {concat(", ", branches)}" if {
	some ref in array.concat(input.http.git.creates, input.http.git.updates)
	not allowed(ref)
}

deny contains $"{ref} may not be deleted" if {
	some ref in input.http.git.deletes
}
