package group

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/image"
)

// script says how a member behaves, by the clock of the test's bubble. Each takes a second to start.
type script struct {
	refuses           bool
	healthy, lifetime time.Duration // after its start; zero for never
	status            int
	ofImage           *image.Healthcheck
}

type fakeSite struct {
	scripts map[string]script
	began   time.Time

	mu             sync.Mutex
	started        map[string]time.Duration
	checks         []time.Duration
	starting, most int
	discarded      int
}

type fakeMember struct {
	script
	site *fakeSite
	born time.Time
}

func (s *fakeSite) change(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *fakeSite) Start(_ context.Context, service *Service) (Member, error) {
	s.change(func() {
		s.started[service.Name], s.most = time.Since(s.began), max(s.most, s.starting+1)
		s.starting++
	})
	defer s.change(func() { s.starting-- })
	if time.Sleep(time.Second); s.scripts[service.Name].refuses {
		return nil, errors.New("refused")
	}
	return &fakeMember{s.scripts[service.Name], s, time.Now()}, nil
}

func (s *fakeSite) Discard(ctx context.Context) error {
	if s.discarded++; s.starting > 0 {
		return errors.New("discarded during a start")
	}
	return ctx.Err()
}

func (m *fakeMember) Health() *image.Healthcheck    { return m.ofImage }
func (m *fakeMember) Output(context.Context) string { return "last\nwords" }

func (m *fakeMember) Check(context.Context, []string, time.Duration) (int, string, error) {
	m.site.change(func() { m.site.checks = append(m.site.checks, time.Since(m.born)) })
	if m.healthy > 0 && time.Since(m.born) >= m.healthy {
		return 0, "", nil
	}
	return 1, "cold", nil
}

func (m *fakeMember) Wait(ctx context.Context) (int, string, error) {
	var end <-chan time.Time
	if m.lifetime > 0 {
		end = time.After(m.lifetime)
	}
	select {
	case <-end:
		return m.status, "exited", nil
	case <-ctx.Done():
		return 0, "", ctx.Err()
	}
}

func up(t *testing.T, services []*Service, scripts map[string]script, o Options) (site *fakeSite, took time.Duration, err error) {
	synctest.Test(t, func(t *testing.T) {
		site = &fakeSite{scripts: scripts, began: time.Now(), started: map[string]time.Duration{}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err = Up(ctx, &Plan{Services: services}, site, o)
		took = time.Since(site.began)
	})
	if (site.discarded == 1) != (err != nil) || err != nil && strings.Contains(err.Error(), "discarded") {
		t.Errorf("discarded %d times after %v", site.discarded, err)
	}
	return site, took, err
}

var check = &image.Healthcheck{Test: []string{"CMD", "check"}}

func chain() ([]*Service, map[string]script) {
	return []*Service{
		{Name: "last", Needs: []Need{{"job", Completed}, {"db", Started}}},
		{Name: "job", Needs: []Need{{"db", Healthy}}},
		{Name: "eager", Needs: []Need{{"db", Started}}},
		{Name: "db", Health: check},
	}, map[string]script{"db": {healthy: 10 * time.Second}, "job": {lifetime: time.Minute, ofImage: check}}
}

func TestEachWaitsForItsConditions(t *testing.T) {
	services, scripts := chain()
	site, _, err := up(t, services, scripts, Options{})
	at := site.started
	if err != nil || at["db"] != 0 || at["eager"] != time.Second || at["job"] < 11*time.Second || at["job"] > 15*time.Second || at["last"] != at["job"]+61*time.Second {
		t.Errorf("%v, %v", at, err)
	}
	site, took, err := up(t, services, scripts, Options{Restored: true, Ended: []string{"job"}})
	if _, again := site.started["job"]; err != nil || again || took != 2*time.Second || len(site.checks) > 0 {
		t.Errorf("restored: %v in %v, %v", site.started, took, err)
	}
}

func TestAnyFailureDiscardsTheStart(t *testing.T) {
	for _, c := range []struct {
		service string
		script  script
		says    string
	}{
		{"db", script{refuses: true}, "service db: refused"},
		{"last", script{refuses: true}, "service last: refused"},
		{"db", script{}, "is not healthy after 1m30s; its check ended with: status 1\nits health check last printed:\n| cold\nits last output:\n| last\n| words"},
		{"db", script{lifetime: time.Second}, "exited before its health check passed"},
		{"db", script{healthy: time.Second, lifetime: 20 * time.Second, status: 2}, "service db: it has exited with status 2"},
		{"job", script{lifetime: time.Second, status: 1}, "service job: it has exited with status 1"},
		{"job", script{}, context.DeadlineExceeded.Error()},
	} {
		services, scripts := chain()
		scripts[c.service] = c.script
		site, _, err := up(t, services, scripts, Options{})
		if _, started := site.started["last"]; err == nil || !strings.Contains(err.Error(), c.says) || started != (c.service == "last") {
			t.Errorf("want %q, got %v after %v", c.says, err, site.started)
		}
	}
}

func TestStartsAreBounded(t *testing.T) {
	var services []*Service
	bound := max(4, 2*runtime.NumCPU())
	for i := range 3 * bound {
		services = append(services, &Service{Name: fmt.Sprint(i)})
	}
	if site, took, err := up(t, services, nil, Options{}); err != nil || site.most != bound || took != 3*time.Second {
		t.Errorf("%d at once, in %v: %v", site.most, took, err)
	}
}

func TestChecksAreFewAndUneven(t *testing.T) {
	for _, c := range []struct {
		health image.Healthcheck
		ends   time.Duration
		most   int
	}{
		{image.Healthcheck{}, 90 * time.Second, 30},
		{image.Healthcheck{Interval: time.Second, Retries: 30}, 30 * time.Second, 80},
		{image.Healthcheck{Interval: 10 * time.Second, StartPeriod: 2 * time.Minute, Retries: 2}, 130 * time.Second, 60},
	} {
		site, took, err := up(t, []*Service{{Name: "a", Health: &c.health}}, map[string]script{"a": {ofImage: check}}, Options{})
		if err == nil || took != time.Second+c.ends || len(site.checks) > c.most {
			t.Errorf("%+v: %d checks in %v: %v", c.health, len(site.checks), took, err)
		}
		var pauses []time.Duration
		for i := range len(site.checks) - 1 {
			pauses = append(pauses, site.checks[i+1]-site.checks[i])
		}
		for i := range len(pauses) - 6 { // as the rule beaconing looks at them
			if seven := pauses[i : i+7]; slices.Max(seven)*2 < slices.Min(seven)*3 {
				t.Errorf("%+v: even pauses: %v", c.health, seven)
			}
		}
	}
}

func TestDownStopsEachBeforeWhatItNeeds(t *testing.T) {
	services, _ := chain()
	order := make(chan string, len(services))
	err := Down(&Plan{Services: services}, func(s *Service) error {
		order <- s.Name
		return errors.New(s.Name)
	})
	close(order)
	var got []string
	for name := range order {
		got = append(got, name)
	}
	if got[3] != "db" || slices.Index(got, "last") > slices.Index(got, "job") || strings.Count(err.Error(), "\n") != 3 {
		t.Errorf("%v, %v", got, err)
	}
}
