package policies

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newService(t *testing.T, acme policy.Reach) *Service {
	dir := t.TempDir()
	d, err := db.Open(dir + "/hub.db")
	check(t, err)
	d.NoSync = true
	t.Cleanup(func() { d.Close() })
	f, err := fleet.Open(fleet.Config{DB: d, Dir: dir + "/logs"})
	check(t, err)
	s, err := Open(Config{Tenants: map[string]policy.Reach{"acme": acme}}, d, f, nil)
	check(t, err)
	return s
}

func as(tenant string, role zaribav1.Role) context.Context {
	return access.With(context.Background(), access.Caller{Tenant: tenant, Name: "alice", Role: role})
}

var admin = as("acme", zaribav1.Role_ROLE_ADMIN)

func source(yaml string) *zaribav1.PolicySource {
	return &zaribav1.PolicySource{Policy: []byte("version: 1\n" + yaml + "\n")}
}

func TestLabelsChooseOnePolicy(t *testing.T) {
	s := newService(t, policy.Reach{})
	for name, labels := range map[string]map[string]string{"rest": {}, "b": {"x": "1"}, "a": {"y": "1"}, "both": {"x": "1", "z": ""}, "urgent": {"u": "1"}, "idle": nil, "baseline": nil} {
		request := &zaribav1.PutPolicyRequest{Name: name, Source: source("")}
		if labels != nil {
			request.Selector = &zaribav1.PolicySelector{Labels: labels}
		}
		if name == "urgent" {
			request.Priority = new(int32(1))
		}
		_, err := s.PutPolicy(admin, request)
		check(t, err)
	}
	for want, labels := range map[string]map[string]string{
		"rest": {"x": "2"}, "b": {"x": "1"}, "a": {"x": "1", "y": "1"}, "both": {"x": "1", "y": "1", "z": ""}, "urgent": {"x": "1", "z": "", "u": "1"},
	} {
		if got := s.chosen("acme", labels); len(got) != 2 || got[0].Name != "baseline" || got[1].Name != want || s.chosen("rival", labels) != nil {
			t.Errorf("%v: got %v, want %s", labels, got, want)
		}
	}
}

func TestABadChangeStoresNothing(t *testing.T) {
	s := newService(t, policy.Reach{})
	for want, request := range map[string]*zaribav1.PutPolicyRequest{
		"cannot be a policy's name": {Name: "a\x00b", Source: source("")}, "is spelt": {Name: "organization"}, "is empty": {Name: "a"}, "root token": {Name: "organisation"},
		"neither a selector": {Name: "baseline", Source: source(""), Selector: new(zaribav1.PolicySelector)}, "the note": {Name: "a", Note: strings.Repeat("x", maxNote+1)},
		"the selector": {Name: "a", Source: source(""), Selector: &zaribav1.PolicySelector{Labels: map[string]string{"": ""}}},
		"when_stale":   {Name: "a", Source: source(""), WhenStale: 9}, "not among the files": {Name: "a", Source: source("rego: [/etc/hostname]")},
		"a@1/r.rego:1": {Name: "a", Source: &zaribav1.PolicySource{Policy: source("rego: [r.rego]").Policy, Files: map[string][]byte{"r.rego": []byte("\xff")}}},
	} {
		if _, err := s.PutPolicy(admin, request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	_, err := s.PutPolicy(admin, &zaribav1.PutPolicyRequest{Name: "a", Source: source(""), DryRun: true})
	check(t, err)
	if _, err := s.GetPolicy(admin, &zaribav1.GetPolicyRequest{Name: "a"}); connect.CodeOf(err) != connect.CodeNotFound {
		t.Errorf("got %v", err)
	}
}

func TestABaselineWarnsOfThePoliciesThatItBreaks(t *testing.T) {
	s := newService(t, policy.Reach{Except: true})
	_, err := s.PutPolicy(admin, &zaribav1.PutPolicyRequest{Name: "ci", Source: source("files: {except: [.env]}")})
	check(t, err)
	for yaml, want := range map[string]int{"": 1, "ceiling: {unlocked: [files.except]}": 0} {
		response, err := s.PutPolicy(admin, &zaribav1.PutPolicyRequest{Name: "baseline", Source: source(yaml)})
		if check(t, err); len(response.Warnings) != want || want > 0 && !strings.Contains(response.Warnings[0], "no sandbox can start under ci@1") {
			t.Errorf("%q: got %q", yaml, response.Warnings)
		}
	}
}

func TestAViewerSeesNoCredentials(t *testing.T) {
	s := newService(t, policy.Reach{Proxies: []string{"http://corp.test:3128"}})
	_, err := s.PutPolicy(admin, &zaribav1.PutPolicyRequest{Name: "a", Source: source("network: {proxy: 'http://me:dummy@corp.test:3128'}")})
	check(t, err)
	for ctx, want := range map[context.Context]bool{admin: true, as("acme", zaribav1.Role_ROLE_VIEWER): false} {
		shown, err := s.GetPolicy(ctx, &zaribav1.GetPolicyRequest{Name: "a"})
		check(t, err)
		compared, err := s.DiffPolicy(ctx, &zaribav1.DiffPolicyRequest{Name: "a"})
		check(t, err)
		for _, text := range []string{string(shown.Source.Policy), compared.Diff} {
			if strings.Contains(text, "dummy") != want || !strings.Contains(text, "corp.test") {
				t.Errorf("got %s", text)
			}
		}
	}
}

func TestHistoryAndPoliciesAreBounded(t *testing.T) {
	s := newService(t, policy.Reach{})
	put := func(tx *db.Tx, name string, n uint32) error {
		return write(tx, "acme", &stored{&zaribav1.PolicyVersion{Name: name, Version: n}, source("")})
	}
	check(t, s.db.Update(func(tx *db.Tx) error {
		for n := range uint32(maxVersions + 1) {
			check(t, put(tx, "0", n+1))
		}
		for n := 1; n < maxPolicies; n++ {
			check(t, put(tx, fmt.Sprint(n), 1))
		}
		if err := put(tx, "more", 1); connect.CodeOf(err) != connect.CodeResourceExhausted {
			t.Errorf("got %v", err)
		}
		return put(tx, "baseline", 1)
	}))
	page, err := s.ListPolicyVersions(admin, &zaribav1.ListPolicyVersionsRequest{Name: "0", Before: 4})
	if check(t, err); len(page.Versions) != 2 || page.Versions[1].Version != 2 {
		t.Errorf("got %v", page)
	}
}

func TestSubmittedCarriesOnlyItsTenantsReach(t *testing.T) {
	reach := policy.Reach{
		Read: []string{"/r"}, Write: []string{"/w"}, Env: []string{"CI"}, Secrets: []policy.SecretReach{{From: "env:K", Hosts: []string{"*"}}},
		Addresses: []string{"10.0.0.0/8"}, Proxies: []string{"none"}, Dev: []string{"caches"}, Trust: true, Except: true,
	}
	for field, value := range reflect.ValueOf(central.ReadReach(central.WriteReach(reach))).Fields() {
		if value.IsZero() {
			t.Errorf("%s does not reach a warden", field.Name)
		}
	}
	s := newService(t, reach)
	pkg, merged, err := s.Submitted(t.Context(), "acme", nil, source("env: [CI]\nlimits: {cpu: 2}"), nil)
	if check(t, err); !reflect.DeepEqual(pkg.Reach, reach) || merged.Limits.CPU != 2 {
		t.Errorf("got %v", pkg)
	}
	if _, _, err := s.Submitted(t.Context(), "rival", nil, source("env: [CI]"), nil); connect.CodeOf(err) != connect.CodeInvalidArgument {
		t.Errorf("got %v", err)
	}
}
