package drill

func isDefaultRule(id string) bool { return true }

func (t *trial) disable(ids []string) {}
