package guard

import (
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// credentialStores are parts of the paths at which people keep logins. The sandbox's home is empty, so
// a look for one finds nothing, but it shows what the workload is after. Other missing files are far too many to report.
var credentialStores = []string{
	".ssh/id_", ".aws/credentials", ".kube/config", ".docker/config.json", "gh/hosts.yml", "gcloud/application_default_credentials.json",
	"gcloud/credentials.db", ".azure/msal", ".git-credentials", ".vault-token", "serviceaccount/token",
}

func (c call) reportMissing(l *lookup) {
	if !slices.ContainsFunc(credentialStores, func(part string) bool { return strings.Contains(l.text, part) }) {
		return
	}
	name := l.text
	if !path.IsAbs(name) {
		start, _ := c.tree.locate(c.t, l.Start) // without a name, the path stays relative
		name = path.Join(start.path, name)
	}
	c.report(&ring.Record{Type: ring.FileMissing, Path: name}, nil)
}
