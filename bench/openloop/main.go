// Command openloop opens and closes a file for two seconds, and prints how often a second,
// then how often in all.
package main

import (
	"fmt"
	"log"
	"os"
	"syscall"
	"time"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: openloop FILE")
	}
	start, count := time.Now(), 0
	for ; count%256 != 0 || time.Since(start) < 2*time.Second; count++ {
		fd, err := syscall.Open(os.Args[1], syscall.O_RDONLY, 0)
		if err != nil {
			log.Fatal(err)
		}
		syscall.Close(fd)
	}
	fmt.Println(float64(count)/time.Since(start).Seconds(), count)
}
