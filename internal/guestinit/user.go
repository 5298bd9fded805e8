package guestinit

import (
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// maxAccounts bounds what is read of /etc/passwd and of /etc/group, in bytes.
const maxAccounts = 16 << 20

type user struct {
	credential *syscall.Credential // nil for pid 1's own
	env        []string
}

// accounts returns the lines of an account file that have at least so many fields. The workload may have replaced it.
func accounts(file string, fields int) (lines [][]string) {
	f, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return nil
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(f, maxAccounts)) // what has been read will do
	for line := range strings.SplitSeq(string(text), "\n") {
		if parts := strings.Split(line, ":"); len(parts) >= fields {
			lines = append(lines, parts)
		}
	}
	return lines
}

// findAccount looks a name or a number up. A number needs no entry.
func findAccount(lines [][]string, what, name string) (entry []string, id uint32, _ error) {
	number := name
	if i := slices.IndexFunc(lines, func(line []string) bool { return line[0] == name || line[2] == name }); i >= 0 {
		entry, number = lines[i], lines[i][2]
	}
	n, err := strconv.ParseUint(number, 10, 31)
	if err != nil {
		return nil, 0, errors.New("the sandbox has no " + what + " " + name)
	}
	return entry, uint32(n), nil
}

// findUser reads USER[:GROUP] as Docker does.
func findUser(spec string) (user, error) {
	if spec == "" {
		return user{}, nil
	}
	name, group, hasGroup := strings.Cut(spec, ":")
	entry, uid, err := findAccount(accounts("/etc/passwd", 6), "user", name)
	if err != nil {
		return user{}, err
	}
	u := user{credential: &syscall.Credential{Uid: uid}, env: []string{"HOME=/", "USER=" + name, "LOGNAME=" + name}}
	groups := accounts("/etc/group", 4)
	if entry != nil {
		u.env = []string{"HOME=" + entry[5], "USER=" + entry[0], "LOGNAME=" + entry[0]}
		if !hasGroup {
			group = entry[3]
			for _, line := range groups {
				if gid, err := strconv.ParseUint(line[2], 10, 31); err == nil && slices.Contains(strings.Split(line[3], ","), entry[0]) {
					u.credential.Groups = append(u.credential.Groups, uint32(gid))
				}
			}
		}
	} else if !hasGroup {
		group = name
	}
	if _, u.credential.Gid, err = findAccount(groups, "group", group); err != nil {
		return user{}, err
	}
	switch same := int(uid) == os.Geteuid(); {
	case same && (!hasGroup || int(u.credential.Gid) == os.Getegid()):
		return user{}, nil
	case os.Geteuid() != 0:
		return user{}, errors.New("cannot run as " + spec + ": the sandbox has only the user who started it, or its image's USER, and that is not root")
	}
	return u, nil
}
