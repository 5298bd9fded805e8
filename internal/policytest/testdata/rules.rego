package zariba

deny contains "too much" if {
	input.http.path == "/pay"
	input.body.amount > 100
}

deny contains "no merging" if "merge" in input.http.graphql.mutations

ask contains "production" if {
	input.http.path == "/deploy"
	"prod" in input.headers["x-env"]
}

deny contains "not for this task" if {
	input.net.port == 5432
	input.task != "migrate"
	input.labels.team == "web"
}

deny contains "after a finding" if {
	input.http.method == "POST"
	input.findings[_].rule == "external:odd"
}

deny contains "outside the project" if {
	input.tool.name == "write_file"
	startswith(input.arguments.path, "/etc/")
}

respond contains "kill" if {
	input.finding.severity == "critical"
	input.sensitive
}
