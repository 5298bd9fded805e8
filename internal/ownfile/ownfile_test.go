package ownfile

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
)

func write(path string) error {
	f, err := Create(path)
	if err != nil {
		return err
	}
	_, err = f.WriteString("new")
	return errors.Join(err, f.Publish(), f.Close())
}

func TestCreate(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	err := errors.Join(
		os.Mkdir("real", 0o755), os.WriteFile("real/kept", []byte("old"), 0o644), os.WriteFile("open", nil, 0o666),
		os.Link("real/kept", "hard"), os.Symlink("real/kept", "link"), os.Symlink("real", "folder"), os.Symlink("real/absent", "dangling"),
		syscall.Mkfifo("pipe", 0o600),
	)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{"fresh", "open", "hard", "real/../up", dir + "/real/absolute"} {
		if err := write(path); err != nil {
			t.Fatal(err)
		}
		if info, err := os.Lstat(path); err != nil || info.Mode() != 0o600 || info.Size() != 3 {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}
	for path, want := range map[string]string{
		"link": "link is a symbolic link", "dangling": "symbolic link", "folder/kept": "folder is a symbolic link", dir + "/folder/kept": "symbolic link",
		"pipe": "not a regular file", "real": "not a regular file", "real/": "not the name of a file", "absent/f": "no such file",
	} {
		if err := write(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}

	f, err := Create("real/kept")
	if err != nil || f.Close() != nil {
		t.Fatal(err)
	}
	content, _ := os.ReadFile("real/kept")
	if entries, _ := os.ReadDir("real"); string(content) != "old" || len(entries) != 2 {
		t.Errorf("the folder has %v, and the old file %q", entries, content)
	}
}

func TestTheCurrentFolderMayBeALink(t *testing.T) {
	link := t.TempDir() + "/link"
	if err := os.Symlink(t.TempDir(), link); err != nil {
		t.Fatal(err)
	}
	t.Chdir(link)
	if err := errors.Join(write("relative"), write(link+"/absolute")); err != nil {
		t.Fatal(err)
	}
}
