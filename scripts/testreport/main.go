// Command testreport runs go test with its arguments. It shows the output of failed
// tests, then names each skipped test with its reason, and ends with go test's result
// lines. When CI=true, a skip is a failure.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
)

func main() {
	if err := run(); err != nil {
		fmt.Printf("FAIL\t%v\n", err)
		os.Exit(1)
	}
}

func run() error {
	cmd := exec.Command("go", append([]string{"test", "-json"}, os.Args[1:]...)...)
	cmd.Stderr = os.Stderr
	events, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	err = report(os.Stdout, events, os.Getenv("CI") == "true")
	return errors.Join(err, cmd.Wait())
}
