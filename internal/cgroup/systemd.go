package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

// systemdTimeout bounds one conversation with the service manager.
const systemdTimeout = 25 * time.Second

func systemdRuns() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// systemdKeeps reports whether systemd manages n and has not delegated it. It would
// undo our limits there the next time that it reloads.
func systemdKeeps(n node) bool {
	if !systemdRuns() {
		return false
	}
	unit := filepath.Base(n.dir)
	unitType, ok := map[string]string{".scope": "Scope", ".service": "Service"}[filepath.Ext(unit)]
	if !ok {
		return n.dir == n.mount || filepath.Ext(unit) == ".slice"
	}
	if os.Geteuid() != 0 && userManagerDir(n) == "" {
		return false // the system's manager lets a user write only where it delegates
	}
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	manager, err := dialManager(ctx)
	if err != nil {
		return true
	}
	defer manager.Close()
	delegate, err := manager.GetUnitTypePropertyContext(ctx, unit, unitType, "Delegate")
	return err != nil || delegate.Value.Value() != true
}

// userManagerDir returns the cgroup of the user's service manager that n lies in, if any.
func userManagerDir(n node) string {
	for dir := range n.lineage() {
		if strings.HasPrefix(filepath.Base(dir), "user@") {
			return dir
		}
	}
	return ""
}

// enclosingSlice returns the innermost slice around own that belongs to our manager.
func enclosingSlice(own []node) (slice string) {
	root := os.Geteuid() == 0
	for _, n := range own {
		userManager := userManagerDir(n)
		for dir := range n.lineage() {
			usersOwn := userManager != "" && len(dir) > len(userManager)
			if base := filepath.Base(dir); filepath.Ext(base) == ".slice" && usersOwn != root {
				// Version 1 hierarchies differ in depth; a slice's name extends its parent's.
				if len(base) > len(slice) {
					slice = base
				}
				break
			}
		}
	}
	return slice
}

// checkUnlimited fails if moving from own to a scope in slice would shed a CPU or
// memory limit.
func checkUnlimited(own []node, slice string) error {
	const noLimit = 1 << 62 // version 1 shows no memory limit as a number above this
	uid := strconv.Itoa(os.Geteuid())
	holdsScope := func(base string) bool {
		stem, isSlice := strings.CutSuffix(base, ".slice")
		return base == slice || isSlice && strings.HasPrefix(slice, stem+"-") ||
			uid != "0" && (base == "user@"+uid+".service" || base == "user-"+uid+".slice")
	}
	for _, n := range own {
		for dir := range n.lineage() {
			if dir == n.mount || holdsScope(filepath.Base(dir)) {
				break
			}
			for _, file := range []string{"cpu.max", "cpu.cfs_quota_us", "memory.max", "memory.high", "memory.limit_in_bytes"} {
				if limit, ok := number(dir, file); ok && limit < noLimit {
					return fmt.Errorf("zariba may not divide its cgroup, and leaving it would escape %s", filepath.Join(dir, file))
				}
			}
		}
	}
	return nil
}

func scopeName(name string) string { return prefix + name + ".scope" }

// enterScope has systemd move this process to a new delegated scope, which
// systemd removes when its last process ends.
func enterScope(name string, controllers []string) error {
	var own []node // also for a controller that the policy does not use
	for _, controller := range []string{cpuController, memoryController} {
		if found, err := locate([]string{controller}); err == nil {
			own = append(own, found...)
		}
	}
	slice := enclosingSlice(own)
	if err := checkUnlimited(own, slice); err != nil {
		return refuse(err, hintUnit, controllers...)
	}
	if err := startScope(scopeName(name), slice); err != nil {
		fix := hintUser
		if os.Geteuid() == 0 {
			fix = hintV2
		}
		return refuse(fmt.Errorf("asking systemd for a cgroup: %w", err), fix, controllers...)
	}
	return nil
}

func startScope(scope, slice string) error {
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	manager, err := dialManager(ctx)
	if err != nil {
		return err
	}
	defer manager.Close()
	properties := []systemd.Property{
		systemd.PropDescription("Zariba sandbox"),
		systemd.PropPids(0), // the sender, whichever pid namespace it is in
		{Name: "Delegate", Value: dbus.MakeVariant(true)},
		{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
	}
	if slice != "" {
		properties = append(properties, systemd.PropSlice(slice))
	}
	done := make(chan string, 1)
	if _, err := manager.StartTransientUnitContext(ctx, scope, "fail", properties, done); err != nil {
		return err
	}
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("starting %s: %s", scope, result)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// locateScope is locate, and checks that enterScope took effect for each controller.
func locateScope(name string, controllers []string) ([]node, error) {
	nodes, err := locate(controllers)
	for _, n := range nodes {
		if filepath.Base(n.dir) != scopeName(name) {
			cause := fmt.Errorf("systemd left this process in %s", n.dir)
			return nil, refuse(cause, hintDelegate, n.controller)
		}
	}
	return nodes, err
}

// dialManager connects to the system's manager for root, and else to the user's. It
// names the sockets itself, since the library's default may launch a bus.
func dialManager(ctx context.Context) (*systemd.Conn, error) {
	bus, private := "/run/dbus/system_bus_socket", "/run/systemd/private"
	uid := strconv.Itoa(os.Geteuid())
	if uid != "0" {
		bus, private = "/run/user/"+uid+"/bus", "/run/user/"+uid+"/systemd/private"
	}
	socket := bus
	if _, err := os.Stat(bus); errors.Is(err, os.ErrNotExist) {
		socket = private
	}
	return systemd.NewConnection(func() (*dbus.Conn, error) {
		conn, err := dbus.Dial("unix:path="+socket, dbus.WithContext(ctx))
		if err != nil {
			return nil, err
		}
		if err = conn.Auth([]dbus.Auth{dbus.AuthExternal(uid)}); err == nil && socket == bus {
			err = conn.Hello()
		}
		if err != nil {
			conn.Close()
			return nil, err
		}
		return conn, nil
	})
}
