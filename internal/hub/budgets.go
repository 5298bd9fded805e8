package hub

import (
	"path/filepath"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/budgets"
)

// addBudgets comes before hosting, whose order hands a sandbox out, and so must find it under its budgets.
func (h *hub) addBudgets() (err error) {
	home := func(tenant string) string { return filepath.Join(h.hostedDir(), tenant) }
	if h.budgets, err = budgets.Open(h.db, h.fleet, home); err != nil {
		return err
	}
	h.serve(zaribav1connect.NewBudgetServiceHandler(h.budgets, h.gate.Options()))
	h.work(h.budgets.Run)
	return nil
}
