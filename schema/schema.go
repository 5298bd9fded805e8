// Package schema holds the JSON Schemas that editors use for Zariba's files.
package schema

import _ "embed" // for the schemas

// Policy is the JSON Schema of a policy file.
//
//go:embed policy.schema.json
var Policy string
