package view

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const (
	gitConfigPath = plan.OwnDir + "/gitconfig"
	otherHome     = "/home/service"
	defaultPath   = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// passedVars, and those that start with LC_, are all that comes from the host unasked.
var passedVars = []string{"PATH", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"}

// gitConfig makes git go by size and date. Inode numbers differ inside, so git would
// otherwise read every file again, and take a denied one for changed.
const gitConfig = `[include]
	path = /etc/gitconfig
[core]
	checkStat = minimal
	trustCtime = false
`

func (b *builder) baseEnv() {
	b.env["PATH"] = defaultPath
	for _, variable := range b.Environ {
		if name, value, _ := strings.Cut(variable, "="); slices.Contains(passedVars, name) || strings.HasPrefix(name, "LC_") {
			b.env[name] = value
		}
	}
	b.trustEnv()
	b.env["GIT_CONFIG_SYSTEM"] = gitConfigPath
	b.addAccount()
}

func (b *builder) policyEnv() {
	for _, v := range b.Policy.Env {
		if !v.FromHost {
			b.env[v.Name] = v.Value
		} else if value, ok := b.getenv(v.Name); ok {
			b.env[v.Name] = value
		}
	}
	maps.Copy(b.env, b.Decoys.Env)
	maps.Copy(b.env, b.Placeholders)
}

// addAccount names the user. One who comes from a directory service is added to /etc/passwd.
func (b *builder) addAccount() {
	passwd, _ := os.ReadFile("/etc/passwd") // without one, the user is its only line
	name, uid, gid := "", os.Geteuid(), os.Getegid()
	if b.OtherUser {
		uid, gid, b.env["HOME"] = int(b.Account.UID), int(b.Account.GID), otherHome
		b.Generated = append(b.Generated, plan.File{Path: otherHome, Folder: true})
	}
	for line := range strings.Lines(string(passwd)) {
		if fields := strings.Split(line, ":"); name == "" && len(fields) > 2 && fields[2] == strconv.Itoa(uid) {
			name = fields[0]
		}
	}
	if name == "" {
		name = "sandbox"
		account := fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\n", name, uid, gid, strings.NewReplacer(":", "", "\n", "").Replace(b.env["HOME"]))
		b.addFile("/etc/passwd", account+string(passwd))
	}
	b.env["USER"], b.env["LOGNAME"] = name, name
}

// enterDir follows StartDir. It comes after the shares.
func (b *builder) enterDir() error {
	dir := b.StartDir
	if dir == "" {
		return nil
	}
	if info, err := os.Stat(dir); b.shareOf(dir) != nil && (err != nil || !info.IsDir()) {
		return fmt.Errorf("working_dir, %s, lies in a shared folder that does not have it", dir)
	} else if b.shareOf(dir) == nil && !reserved(dir) {
		b.Generated = append(b.Generated, plan.File{Path: dir, Folder: true})
	}
	b.Dir, b.env["PWD"] = dir, dir
	return nil
}

func (b *builder) addFile(p, text string) {
	b.Generated = append(b.Generated, plan.File{Path: p, Data: []byte(text)})
}

func (b *builder) generate() {
	b.addFile("/etc/resolv.conf", "nameserver "+b.Resolver.String()+"\n")
	b.addFile("/etc/hostname", b.Hostname+"\n")
	own := " " + b.Hostname
	if b.Address.IsValid() {
		own = "\n" + b.Address.String() + "\t" + b.Hostname
	}
	b.addFile("/etc/hosts", "127.0.0.1\tlocalhost"+own+"\n::1\tlocalhost\n")
	b.addFile("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
	b.addFile(gitConfigPath, gitConfig)
	for _, p := range slices.Sorted(maps.Keys(b.Decoys.Files)) {
		b.addFile(p, b.Decoys.Files[p])
	}
}

// checkDecoys refuses a decoy that could not be planted. The policy knows only of the shares that it names.
func (b *builder) checkDecoys() error {
	for file := range b.Decoys.Files {
		for _, share := range append(slices.Clone(b.Shares), plan.Share{Path: plan.OwnDir}, plan.Share{Path: "/proc"}, plan.Share{Path: "/sys"}, plan.Share{Path: "/dev"}) {
			if strings.HasPrefix(file+"/", share.Path+"/") {
				return fmt.Errorf("the decoy %s cannot be planted in %s; choose another place, such as ~/.aws/credentials", file, share.Path)
			}
		}
	}
	return nil
}
