package budget

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/state"
)

const (
	// MaxBudgets is how many labels of a state folder, or of a tenant, can have a budget.
	MaxBudgets = 10_000

	labelsDir   = "budgets"
	labelPrefix = "label-"
	// nameFile has the label, so that a budget whose ledger is lost can still be named.
	nameFile = "label"
)

// CheckLabel refuses a name that is no KEY=VALUE.
func CheckLabel(label string) error {
	_, err := state.ParseLabels([]string{label})
	return err
}

// Names returns labels as the names of their budgets, in order.
func Names(labels map[string]string) (names []string) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		names = append(names, key+"="+labels[key])
	}
	return names
}

// Labels is the budgets of labels in one state folder. A label has a budget for as long as it has a folder there.
type Labels struct{ dir string }

// LabelsIn returns those of the state folder home.
func LabelsIn(home string) Labels { return Labels{filepath.Join(home, labelsDir)} }

// Find returns the label's budget, if it has one.
func (b Labels) Find(label string) (s Share, found bool, _ error) {
	sum := sha256.Sum256([]byte(label))
	s = Share{Name: label, Dir: filepath.Join(b.dir, labelPrefix+hex.EncodeToString(sum[:16]))}
	_, err := os.Lstat(s.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return s, false, nil
	}
	return s, err == nil, err
}

// Set gives the label a budget, or changes its limits. What has been used stays so.
func (b Labels) Set(label string, change func(*Limits) error) error {
	s, found, err := b.Find(label)
	if err != nil {
		return err
	}
	if !found {
		if err := b.create(s, change); !errors.Is(err, fs.ErrExist) { // otherwise somebody else was quicker
			return err
		}
	}
	return s.Edit(func(l *Ledger) error {
		limits := l.Limits
		err := change(&limits)
		l.SetLimits(limits)
		return errors.Join(err, limits.Check())
	})
}

func (b Labels) create(s Share, change func(*Limits) error) error {
	l := New(s.Name, Limits{})
	if err := change(&l.Limits); err != nil {
		return err
	}
	if all, _ := os.ReadDir(b.dir); len(all) >= MaxBudgets { // it may not exist yet
		return fmt.Errorf("there are %d budgets already; remove some", MaxBudgets)
	}
	draft, err := create(b.dir, "draft-", l)
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(draft.Dir) }() // nobody reads a draft
	if err := errors.Join(os.WriteFile(filepath.Join(draft.Dir, nameFile), []byte(s.Name), 0o600), draft.write(l, true)); err != nil {
		return err
	}
	return os.Rename(draft.Dir, s.Dir)
}

// Remove frees the sandboxes under a label's budget, and deletes it, damaged or not.
func (b Labels) Remove(s Share) error {
	gone := Share{Dir: filepath.Join(b.dir, "removed-"+state.NewID())}
	move := func() error { return os.Rename(s.Dir, gone.Dir) }
	f, err := s.open()
	if err != nil {
		err = move()
	} else {
		defer f.lock.Close()
		ctx, cancel := context.WithTimeout(context.Background(), lockPatience)
		defer cancel()
		err = f.locked(ctx, func() error {
			if err := move(); err != nil {
				return err
			}
			return f.lock.Truncate(1)
		})
	}
	if err != nil {
		return err
	}
	gone.ringAll()
	return os.RemoveAll(gone.Dir)
}

// List returns the budgets by label.
func (b Labels) List() (shares []Share, _ error) {
	entries, err := os.ReadDir(b.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if s := (Share{Name: entry.Name(), Dir: filepath.Join(b.dir, entry.Name())}); strings.HasPrefix(s.Name, labelPrefix) {
			if label, err := os.ReadFile(filepath.Join(s.Dir, nameFile)); err == nil && CheckLabel(string(label)) == nil {
				s.Name = string(label)
			}
			shares = append(shares, s)
		}
	}
	slices.SortFunc(shares, func(a, b Share) int { return strings.Compare(a.Name, b.Name) })
	return shares, err
}
