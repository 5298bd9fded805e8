package forensics

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const policiesDir = "policies"

func policyPath(dir string, seq uint64) string {
	return filepath.Join(dir, policiesDir, strconv.FormatUint(seq, 10)+".txt")
}

// KeepPolicy stores, in the sandbox's folder dir, the policy that the event seq has put in force: what
// it says once merged, and then each of its files. Redact takes out the values of secrets.
func KeepPolicy(dir string, seq uint64, p *policy.Policy, redact func(string) string) error {
	var b strings.Builder
	fmt.Fprintf(&b, "zariba policy history 1\nin force from event %d\ndigest %s\n\n", seq, p.Digest)
	for _, s := range p.Describe() {
		fmt.Fprintf(&b, "%s: %s (%s)\n", s.Section, plain.Text(redact(s.Text)), plain.Text(s.Origin))
	}
	for _, t := range p.Texts() {
		text := strings.TrimSuffix(redact(t.Text), "\n")
		fmt.Fprintf(&b, "\n==> %s (%d lines) <==\n%s\n", plain.Text(t.Name), strings.Count(text, "\n")+1, text)
	}
	if err := os.MkdirAll(filepath.Join(dir, policiesDir), 0o700); err != nil {
		return err
	}
	return os.WriteFile(policyPath(dir, seq), []byte(b.String()), 0o600)
}

func (c *collector) addPolicies() error {
	var failed tally
	for _, seq := range c.log.policies {
		file := policyPath(c.dir, seq)
		if err := c.addFile(path.Join("policy", filepath.Base(file)), file); err != nil {
			failed.add(fmt.Errorf("that of event %d: %w", seq, err))
		}
	}
	return failed.err()
}
