package link

import "github.com/zariba-sandbox/zariba/internal/policy"

// Hosted is what a hub gives, as JSON, to the warden of a sandbox that it starts for a tenant.
type Hosted struct {
	// Policy is the tenant's. It is never nil, as it also says how little of the host the sandbox may reach.
	Policy *policy.Package `json:"policy"`
	// Hide lists the hub's own files and folders.
	Hide []string `json:"hide"`
}

// HostedWorkspace is where a hosted sandbox has its workspace, which is not the host's folder of that name.
const HostedWorkspace = "/workspace"
