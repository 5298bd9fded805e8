package warden

import (
	"fmt"
	"os"

	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
)

// loadSecrets needs no real value for a replay, in which no request leaves.
func (w *warden) loadSecrets() (*secrets.Set, error) {
	if w.Replay == "" {
		return secrets.Load(w.Policy.Secrets, os.Getenv)
	}
	return secrets.LoadStandIns(w.Policy.Secrets, os.Getenv)
}

// checkEnv refuses to let a real value in by way of another variable that happens to hold it.
func (w *warden) checkEnv() error {
	for _, v := range w.Policy.Env {
		if v.FromHost {
			v.Value = os.Getenv(v.Name)
		}
		if w.secrets.Redact(v.Value) != v.Value {
			return fmt.Errorf("the policy's env passes %s to the sandbox, and it holds the real value of a secret", v.Name)
		}
	}
	return nil
}

// maskArguments puts placeholders where the user's shell has expanded a secret's variable,
// so that the value gets into neither the sandbox nor the log. The command works as it was meant to.
func (w *warden) maskArguments() {
	found := false
	mask := func(text string) string {
		masked := w.secrets.Redact(text)
		found = found || masked != text
		return masked
	}
	for i, arg := range w.Command {
		w.Command[i] = mask(arg)
	}
	for key, value := range w.Labels {
		w.Labels[key] = mask(value)
	}
	if w.Name, w.Task, w.TraceID = mask(w.Name), mask(w.Task), mask(w.TraceID); found {
		w.Warn("the command line holds a secret's real value, which this machine's users can see; the sandbox gets the placeholder instead")
	}
}
