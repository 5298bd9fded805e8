package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	cpuController    = "cpu"
	memoryController = "memory"

	// The scheduler takes a quota of at least 1 ms in a period of at most 1 s.
	minQuota    = 1_000 // µs
	usualPeriod = 100_000
	maxPeriod   = 1_000_000
	minCores    = float64(minQuota) / maxPeriod
	maxCores    = 1e6
)

func (l Limits) check() error {
	if inRange := l.CPU >= minCores && l.CPU <= maxCores; l.CPU != 0 && !inRange {
		fix := fmt.Sprintf("give a number of cores from %g to %.0f", minCores, maxCores)
		return refuse(fmt.Errorf("%g is out of range", l.CPU), fix, cpuController)
	}
	if l.Memory < 0 {
		return refuse(fmt.Errorf("%d is negative", l.Memory), "give a size such as 2GiB", memoryController)
	}
	return nil
}

func (l Limits) controllers() (names []string) {
	if l.CPU != 0 {
		names = append(names, cpuController)
	}
	if l.Memory != 0 {
		names = append(names, memoryController)
	}
	return names
}

func limitCPU(n node, cores float64) error {
	if !n.v2 {
		// Version 1 rejects a quota above an ancestor's, which binds anyway.
		for dir := range n.lineage() {
			quota, limited := number(dir, "cpu.cfs_quota_us")
			if period, ok := number(dir, "cpu.cfs_period_us"); limited && ok {
				cores = min(cores, float64(quota)/float64(period))
			}
		}
	}
	period := int64(usualPeriod)
	if cores*usualPeriod < minQuota {
		period = maxPeriod
	}
	quota := int64(cores*float64(period) + 1e-6) // rounds down, but not for an inexact float
	if n.v2 {
		return write(n.dir, "cpu.max", fmt.Sprintf("%d %d", quota, period))
	}
	if err := write(n.dir, "cpu.cfs_period_us", strconv.FormatInt(period, 10)); err != nil {
		return err
	}
	return write(n.dir, "cpu.cfs_quota_us", strconv.FormatInt(quota, 10))
}

func limitMemory(n node, bytes int64) error {
	size := strconv.FormatInt(bytes, 10)
	// On version 1, memory.oom_control is inherited and may have the killer off.
	settings := [][2]string{{"memory.limit_in_bytes", size}, {"memory.swappiness", "0"}, {"memory.oom_control", "0"}}
	swapFile, swapValue := "memory.memsw.limit_in_bytes", size // memory and swap together
	if n.v2 {
		settings = [][2]string{{"memory.max", size}, {"memory.oom.group", "1"}}
		swapFile, swapValue = "memory.swap.max", "0"
	}
	for _, s := range settings {
		if err := write(n.dir, s[0], s[1]); err != nil {
			return err
		}
	}
	if err := write(n.dir, swapFile, swapValue); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var host unix.Sysinfo_t
	if err := unix.Sysinfo(&host); err != nil {
		return fmt.Errorf("asking whether the host has swap: %w", err)
	}
	if host.Totalswap > 0 {
		return refuse(errors.New("the host has swap and does not account for it"), hintSwap, memoryController)
	}
	return nil
}

// checkBound deals with the inherited attributes that exempt a process from a limit.
func checkBound(controller string, pid int) error {
	if controller == memoryController {
		proc := "/proc/" + strconv.Itoa(pid)
		adjustment, err := words(proc, "oom_score_adj")
		if err == nil && len(adjustment) == 1 && adjustment[0] == "-1000" { // never killed
			err = write(proc, "oom_score_adj", "0")
		}
		return err
	}
	attr, err := unix.SchedGetAttr(pid, 0)
	if err != nil {
		return fmt.Errorf("reading the scheduling policy of process %d: %w", pid, err)
	}
	switch attr.Policy {
	case unix.SCHED_NORMAL, unix.SCHED_BATCH, unix.SCHED_IDLE:
		return nil
	}
	return refuse(fmt.Errorf("a quota does not bind scheduling policy %d", attr.Policy), hintRealtime, cpuController)
}
