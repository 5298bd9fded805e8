package ownfile

import (
	"os"
	"testing"
)

func TestAKilledProgramWouldLeaveNothing(t *testing.T) {
	dir := t.TempDir()
	f, err := Create(dir + "/out")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	before, _ := os.ReadDir(dir)
	err = f.Publish()
	if after, _ := os.ReadDir(dir); err != nil || len(before) != 0 || len(after) != 1 || after[0].Name() != "out" {
		t.Errorf("the folder held %v, and then %v: %v", before, after, err)
	}
}
