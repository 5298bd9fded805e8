package hosting

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Config is the operator's part, under the key hosting.
type Config struct {
	// Disabled refuses to start any sandbox on the hub's machine.
	Disabled bool `json:"disabled"`
	// RequireImage keeps sandboxes from the machine's system folders.
	RequireImage bool        `json:"require_image"`
	Images       []ImageRule `json:"images"`
	// MaxSandboxes bounds the hosted sandboxes of all tenants together.
	MaxSandboxes int           `json:"max_sandboxes"`
	Expiry       time.Duration `json:"expiry"`
	MaxExpiry    time.Duration `json:"max_expiry"`
	QueueTimeout time.Duration `json:"queue_timeout"`
	// Quota is that of each tenant that has none of its own.
	Quota struct {
		Sandboxes *uint32 `json:"sandboxes"`
		CPU       string  `json:"cpu"`
		Memory    string  `json:"memory"`
		Snapshots *uint32 `json:"snapshots"`
		Queue     *uint32 `json:"queue"`
	} `json:"quota"`
}

// complete fills in the defaults, and returns the default quota.
func (c *Config) complete() (*zaribav1.Quota, error) {
	c.MaxSandboxes, c.QueueTimeout, c.MaxExpiry = cmp.Or(c.MaxSandboxes, 1000), cmp.Or(c.QueueTimeout, time.Minute), cmp.Or(c.MaxExpiry, max(c.Expiry, 7*24*time.Hour))
	var errs []error
	if c.Expiry = cmp.Or(c.Expiry, min(time.Hour, c.MaxExpiry)); c.Expiry > c.MaxExpiry {
		errs = append(errs, errors.New("hosting.expiry is above hosting.max_expiry"))
	}
	for i := range c.Images {
		if err := c.Images[i].check(); err != nil {
			errs = append(errs, fmt.Errorf("hosting.images[%d]: %w", i, err))
		}
	}
	q := &zaribav1.Quota{Sandboxes: c.Quota.Sandboxes, Snapshots: c.Quota.Snapshots, Queue: c.Quota.Queue}
	if c.Quota.CPU != "" {
		cores, err := strconv.ParseFloat(c.Quota.CPU, 64)
		if q.Cpu = &cores; err != nil {
			errs = append(errs, fmt.Errorf("hosting.quota.cpu: %q is not a number", c.Quota.CPU))
		}
	}
	if c.Quota.Memory != "" {
		size, err := policy.ParseSize(c.Quota.Memory)
		if q.Memory = &size; err != nil {
			errs = append(errs, fmt.Errorf("hosting.quota.memory: %w", err))
		}
	}
	if err := checkQuota(q); err != nil {
		errs = append(errs, fmt.Errorf("hosting.quota: %w", err))
	}
	return q, errors.Join(errs...)
}

// Private returns the paths that the rules for images name. They are for the wardens, and no sandbox is to see them.
func (c *Config) Private() (paths []string) {
	for _, rule := range c.Images {
		// As in oci:PATH:NAME.
		for _, p := range append(strings.Split(rule.Source, ":"), rule.Source, rule.DockerConfig) {
			if filepath.IsAbs(p) {
				paths = append(paths, p)
			}
		}
	}
	return paths
}
