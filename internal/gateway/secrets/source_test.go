package secrets

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func write(p, content string) error { return os.WriteFile(p, []byte(content), 0o700) }

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("it never came true that " + what)
		}
	}
}

// started loads KEY for api.test, and returns its reports.
func started(t *testing.T, spec policy.Secret) (*Set, chan Refresh) {
	t.Helper()
	spec.Name, spec.Hosts = "KEY", []string{"api.test"}
	set, err := Load([]policy.Secret{spec}, nil)
	must(t, err)
	reports := make(chan Refresh, 1000)
	set.Start(Config{Report: func(r Refresh) { reports <- r }})
	t.Cleanup(set.Close)
	return set, reports
}

func sent(t *testing.T, scope *Scope, placeholder string) string {
	t.Helper()
	header := http.Header{"X-Key": {placeholder}}
	_, err := scope.Swap(t.Context(), header, "")
	must(t, err)
	return header.Get("X-Key")
}

func TestAFailedRefreshKeepsTheLastValue(t *testing.T) {
	file := policy.Resolve(t.TempDir()) + "/key"
	must(t, write(file, "dummy-first"))
	set, reports := started(t, policy.Secret{File: file, Refresh: time.Millisecond})
	scope, placeholder := set.For("api.test"), set.Placeholders()["KEY"]
	masker := set.For("other.test").Masker()

	must(t, os.Remove(file))
	if r := <-reports; !r.Failed || !strings.Contains(r.Reason, "no such file") || sent(t, scope, placeholder) != "dummy-first" {
		t.Fatalf("got %+v", r)
	}
	must(t, write(file+".new", "dummy-second-value"), os.Rename(file+".new", file))
	eventually(t, "the new value is sent", func() bool { return sent(t, scope, placeholder) == "dummy-second-value" })
	if got := masker.String("dummy-first dummy-second-value"); got != placeholder+" "+placeholder {
		t.Errorf("got %s", got)
	}
}

func TestEarlierValuesAreBounded(t *testing.T) {
	set, placeholder := mustLoad(t, "dummy-value-000")
	for i := 1; i <= maxEarlier+1; i++ {
		set.put(set.now().all[0].secret, fmt.Sprintf("dummy-value-%03d", i), time.Time{})
	}
	if got := set.Redact("dummy-value-000 dummy-value-001"); got != "dummy-value-000 "+placeholder {
		t.Errorf("got %s", got)
	}
}

func TestRejectionsRefreshOnceAndNobodyWaits(t *testing.T) {
	dir := t.TempDir()
	set, reports := started(t, policy.Secret{Dir: dir, Refresh: time.Hour,
		Command: `echo >>runs; n=$(wc -l <runs); while [ $n = 2 ] && [ ! -e go ]; do sleep 0.01; done; echo dummy-value-$n`})
	scope, placeholder := set.For("api.test"), set.Placeholders()["KEY"]
	runs := func() int { text, _ := os.ReadFile(dir + "/runs"); return len(text) }
	scope.Rejected(nil, "key="+placeholder)
	eventually(t, "the command runs again", func() bool { return runs() == 2 })
	if got := sent(t, scope, placeholder); got != "dummy-value-1" {
		t.Errorf("during the refresh: %s", got)
	}
	must(t, write(dir+"/go", ""))
	<-reports
	for range 5 { // each is taken before the next fits
		set.renewers[0].rejected <- struct{}{}
	}
	if got := sent(t, scope, placeholder); got != "dummy-value-2" || runs() != 2 {
		t.Errorf("got %s after %d runs", got, runs())
	}
}

func TestCommandsAreBounded(t *testing.T) {
	for command, want := range map[string]string{
		"echo dummy-out; echo dummy-err >&2; exit 3": "exit status 3",
		"yes dummy": "prints more than",
		"cat":       "is empty",
	} {
		_, err := Load([]policy.Secret{{Name: "KEY", Command: command}}, nil)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "dummy") {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
	if _, err := runCommand(t.Context(), policy.Secret{Command: "sleep 600"}, time.Millisecond); err == nil || !strings.Contains(err.Error(), "did not end") {
		t.Errorf("got %v", err)
	}
	pid, err := runCommand(t.Context(), policy.Secret{Command: "sleep 600 & printf $!"}, time.Minute)
	must(t, err)
	eventually(t, "the command's child ends", func() bool {
		stat, err := os.ReadFile("/proc/" + pid + "/stat")
		return err != nil || strings.Contains(string(stat), ") Z ")
	})
}

func TestCommandsUseNothingThatTheSandboxWrites(t *testing.T) {
	work, bin := policy.Resolve(t.TempDir()), policy.Resolve(t.TempDir())
	must(t, write(work+"/tool", "#!/bin/sh\necho from-work"), write(bin+"/tool", "#!/bin/sh\necho from-bin $PWD $LIBS $OPTIONS"),
		os.Symlink(work+"/tool", bin+"/linked"), write(bin+"/venv", "#!"+work+"/tool\n"))
	t.Setenv("PATH", work+":.::"+bin+":/usr/bin:/bin")
	t.Setenv("LIBS", work+"/lib:/usr/lib")
	t.Setenv("OPTIONS", "--require "+work+"/hook.js")
	t.Chdir(work)
	run := func(command string) (string, error) {
		return runCommand(t.Context(), policy.Secret{Command: command, Writable: policy.Folders{work}}, time.Minute)
	}
	if got, err := run("tool"); err != nil || got != "from-bin / /usr/lib\n" {
		t.Errorf("got %q, %v", got, err)
	}
	for _, command := range []string{"linked", "venv", "true && sh '" + work + "/tool'"} {
		if _, err := run(command); err == nil || !strings.Contains(err.Error(), "the sandbox can write "+work) {
			t.Errorf("%s: got %v", command, err)
		}
	}
}

func TestAFileIsNotReadThroughALink(t *testing.T) {
	for want, replace := range map[string]func(dir, other string) error{
		"": func(dir, _ string) error { return write(dir+"/key", "dummy-second") },
		"a symlink": func(dir, other string) error {
			return os.Symlink(other+"/key", dir+"/key")
		},
		"a symlink or": func(dir, other string) error { return errors.Join(os.Remove(dir), os.Symlink(other, dir)) },
		"a hard link":  func(dir, other string) error { return os.Link(other+"/key", dir+"/key") },
		"another folder": func(dir, other string) error {
			return errors.Join(os.Remove(dir), os.Rename(other, dir))
		},
	} {
		work, other := policy.Resolve(t.TempDir()), t.TempDir()
		must(t, os.Mkdir(work+"/d", 0o700), write(work+"/d/key", "dummy-first"), write(other+"/key", "dummy-other"))
		set, _ := started(t, policy.Secret{File: work + "/d/key", Writable: policy.Folders{work}, Refresh: time.Hour})
		must(t, os.Remove(work+"/d/key"), replace(work+"/d", other))
		err := set.reload(t.Context(), set.now().all[0].secret)
		if value := set.now().all[0].value; want == "" && value != "dummy-second" || want != "" && (value != "dummy-first" || !strings.Contains(fmt.Sprint(err), want)) {
			t.Errorf("%q: got %s, %v", want, value, err)
		}
	}
}

func TestALinkOutOfReachIsFollowedAnew(t *testing.T) {
	dir, work := policy.Resolve(t.TempDir()), policy.Resolve(t.TempDir())
	must(t, write(dir+"/1", "dummy-one"), write(dir+"/2", "dummy-two"), write(work+"/3", "dummy-three"), os.Symlink("1", dir+"/key"))
	set, _ := started(t, policy.Secret{File: dir + "/1", Link: dir + "/key", Writable: policy.Folders{work}, Refresh: time.Hour})
	var refused []bool
	for _, target := range []string{"2", work + "/3"} {
		must(t, os.Remove(dir+"/key"), os.Symlink(target, dir+"/key"))
		refused = append(refused, set.reload(t.Context(), set.now().all[0].secret) != nil)
	}
	if value := set.now().all[0].value; value != "dummy-two" || !slices.Equal(refused, []bool{false, true}) {
		t.Errorf("got %s, %v", value, refused)
	}
}

func TestTheTableOfTokensIsBounded(t *testing.T) {
	set, _ := started(t, policy.Secret{OAuth: &policy.OAuth{Host: "auth.test", Port: 443, Target: "/token"}})
	scope := set.For("auth.test")
	var tokens []string
	for i := range maxIssued {
		tokens = append(tokens, fmt.Sprintf(`{"access_token":"dummy-token-%03d"}`, i))
	}
	_, err := scope.Absorb(nil, "/token", http.StatusOK, []byte(`{"all":[`+strings.Join(tokens, ",")+`]}`))
	must(t, err)
	trade := func() error { _, err := scope.Trade(t.Context(), 443, "/token", http.Header{}, nil); return err }
	if err := trade(); err == nil || set.Redact("dummy-token-000") != set.Named()["KEY.access_token.1"] {
		t.Fatalf("a full table gives %v, and %s for its first token", err, set.Redact("dummy-token-000"))
	}
	set.put(set.now().all[0].secret, "dummy-token-000", time.Unix(1, 0))
	must(t, trade())
}
